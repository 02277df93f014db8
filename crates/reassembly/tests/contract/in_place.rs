//! When a frame is put together in the guest's own buffers.

use gangway_packet::Offload;

use crate::frames::*;
use crate::queue::*;

fn shapes(delivered: &Delivered) -> Vec<usize> {
    delivered.iter().map(|(_, frame)| frame.len() / 1001).collect()
}

#[test]
fn a_stream_goes_there_from_its_second_frame_and_comes_out_the_same() {
    for first in every_layout() {
        let (frames, mut queue) = (stream(first, 200), Queue::new());
        frames.iter().for_each(|frame| queue.push(frame));
        queue.wait(5000);
        assert_eq!((shapes(&queue.delivered), queue.in_place), (vec![64, 64, 64, 8], 3));

        let mut starved = Queue::new();
        starved.room = 0;
        frames.iter().for_each(|frame| starved.push(frame));
        assert_eq!(starved.in_place, 0);
        assert!(starved.finish() == queue.finish());
    }
}

#[test]
fn no_segment_that_differs_joins_an_open_frame() {
    for (first, oddity) in every_layout().flat_map(|first| ODDITIES.map(|it| (first, Some(it)))) {
        let mut sent = segments(first, 3);
        sent[2].oddity = oddity;
        let frames: Vec<_> = sent.into_iter().map(Segment::frame).collect();
        let mut queue = Queue::new().calmed();
        frames.iter().for_each(|frame| queue.push(frame));
        assert!(queue.in_place > 0);
        let delivered = queue.finish();
        assert_eq!(shapes(&delivered), [2, 1], "{oddity:?}");
        assert_eq!(delivered[1].0, Offload::default());
        assert_eq!(cut_up(delivered), frames);
    }
}

#[test]
fn a_stranger_cuts_one_frame_short_and_no_more() {
    let arp = [&[2; 12][..], &[0x08, 0x06], &[0; 46]].concat();
    let acknowledgement = Segment { port: 2, ..Segment::first(false, 0, 0) }.frame();
    for stranger in [arp, acknowledgement] {
        let mut queue = Queue::new().calmed();
        for ten in stream(Segment::first(false, 0, 1001), 130).chunks(10) {
            ten.iter().for_each(|frame| queue.push(frame));
            queue.push(&stranger);
        }
        let merged: Vec<_> =
            shapes(&queue.finish()).into_iter().filter(|&count| count > 0).collect();
        assert_eq!(merged, [10, 64, 56]);
    }
}

#[test]
fn after_one_segment_out_of_order_neighbours_are_joined_again() {
    let frames = stream(Segment::first(true, 0, 1001), 8);
    let mut queue = Queue::new().calmed();
    [0, 1, 3, 2, 5, 4, 7, 6].into_iter().for_each(|at| queue.push(&frames[at]));
    let delivered = queue.finish();
    assert_eq!(shapes(&delivered), [2, 6]);
    assert_eq!(cut_up(delivered), frames);
}
