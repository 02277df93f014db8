//! The frames with which a guest sets its own rules for merging. They are spelled out here, as
//! docs/coalescing.md gives them, so that a change to the format shows.

use gangway_rig::wait_until;

use super::offloads::{FLOWS, link};
use crate::support::*;

const DONE: u8 = 0;
const BEYOND_LIMITS: u8 = 1;
const NOT_UNDERSTOOD: u8 = 2;
const STATE: u8 = 1;
const SEGMENTS: u8 = 2;
const HOLD: u8 = 4;

fn rules(on: bool, segments: u8, micros: u32) -> Vec<u8> {
    [[on.into(), 0, 0, segments], micros.to_be_bytes()].concat()
}

fn request(version: u8, fields: u8, rules: &[u8]) -> Vec<u8> {
    [
        &mac(EVERYONE),
        &mac(2),
        &b"\x88\xb5GANG"[..],
        &[version, 1, 0, fields],
        b"\x01\x02\x03\x04",
        rules,
    ]
    .concat()
}

/// Returns the status, the rules in force, and the limits.
fn ask(nic: &mut Nic, request: &[u8]) -> (u8, Vec<u8>, Vec<u8>) {
    nic.send(request);
    let answer = nic.receive();
    assert_eq!((answer.len(), &answer[..6]), (60, &mac(2)[..]));
    assert_eq!(
        (&answer[12..21], &answer[22..26]),
        (&b"\x88\xb5GANG\x01\x02\x00"[..], &[1, 2, 3, 4][..])
    );
    (answer[21], answer[26..34].to_vec(), answer[34..42].to_vec())
}

/// The segments in each frame that a burst of twelve becomes.
fn burst(sender: &mut Nic, receiver: &mut Nic) -> Vec<usize> {
    sender.send_all(Header::default(), &FLOWS[0].segments(12));
    let mut counts = Vec::new();
    while counts.iter().sum::<usize>() < 12 {
        counts.push(receiver.receive_with_header().1.len() / Flow::SEGMENT_LEN);
    }
    counts
}

#[test]
fn a_guests_rules_work_at_once_and_last_until_its_vmm_leaves() {
    let (host, mut sender, mut receiver) = link(",coalesce-segments=8", OFFLOADS);
    let given = rules(true, 8, 50);
    assert_eq!(ask(&mut receiver, &request(1, 0, &[0; 8])), (DONE, given.clone(), given.clone()));
    assert_eq!(burst(&mut sender, &mut receiver), [8, 4]);
    for (fields, wanted, expected) in [
        (SEGMENTS, rules(true, 5, 50), &[5, 5, 2][..]),
        (STATE, rules(false, 5, 50), &[1; 12]),
        (STATE | HOLD, rules(true, 5, 0), &[5, 5, 2]),
    ] {
        assert_eq!(ask(&mut receiver, &request(1, fields, &wanted)), (DONE, wanted, given.clone()));
        assert_eq!(burst(&mut sender, &mut receiver), expected);
    }
    host.wait_for_counter("b", "rule_frames", 4);

    drop(receiver);
    wait_until("the port is free", || host.device("b")["connected"] == false);
    assert_eq!(burst(&mut sender, &mut Nic::connect(&host, "b.sock", OFFLOADS)), [8, 4]);
}

#[test]
fn an_explicit_hold_of_the_operator_or_the_tenant_is_the_longest() {
    let longest_hold = |nic: &mut Nic, request: &[u8]| {
        nic.send(request);
        u32::from_be_bytes(nic.receive()[42..46].try_into().unwrap())
    };
    for (keys, longest) in [
        ("", 4000),
        (",coalesce-hold=50us", 50),
        (",coalesce-hold=1s", 1_000_000),
        (",coalesce-max-hold=50us", 50),
        (",coalesce-max-hold=300us", 300),
        (",coalesce-max-hold=1s", 4000),
        (",coalesce-hold=30us,coalesce-max-hold=1ms", 30),
    ] {
        let (_host, _sender, mut nic) = link(keys, OFFLOADS);
        assert_eq!(
            longest_hold(&mut nic, &request(1, SEGMENTS, &rules(true, 8, 0))),
            longest,
            "{keys}"
        );
        assert_eq!(longest_hold(&mut nic, &request(1, HOLD, &rules(true, 8, 20))), 20, "{keys}");
    }
}

#[test]
fn switching_off_delivers_what_is_held() {
    let (_host, mut sender, mut receiver) = link(",coalesce-hold=1s", OFFLOADS);
    sender.send(&FLOWS[0].frame(0, 1));
    receiver.send(&request(1, STATE, &[0; 8]));
    assert_eq!(receiver.try_receive(), Some(FLOWS[0].frame(0, 1)));
}

#[test]
fn a_request_beyond_the_operators_limits_changes_nothing() {
    let (_host, _sender, mut receiver) =
        link(",coalesce-segments=8,coalesce-max-hold=1ms", OFFLOADS);
    let (given, limits) = (rules(true, 8, 50), rules(true, 8, 1000));
    for wanted in [rules(false, 9, 50), rules(true, 1, 50), rules(true, 8, 1001)] {
        assert_eq!(
            ask(&mut receiver, &request(1, 7, &wanted)),
            (BEYOND_LIMITS, given.clone(), limits.clone())
        );
    }
    assert_eq!(
        ask(&mut receiver, &request(2, 7, &limits)),
        (NOT_UNDERSTOOD, given.clone(), limits.clone())
    );
    assert_eq!(ask(&mut receiver, &request(1, 8, &limits)).0, NOT_UNDERSTOOD);
    assert_eq!(ask(&mut receiver, &request(1, 7, &limits)), (DONE, limits.clone(), limits));

    let (_host, _sender, mut receiver) = link(",coalesce=off", OFFLOADS);
    assert_eq!(ask(&mut receiver, &request(1, STATE, &given)).0, BEYOND_LIMITS);
}

#[test]
fn no_frame_of_that_type_is_ever_forwarded() {
    let (host, mut neighbour, mut nic) = link("", OFFLOADS);
    let valid = request(1, 0, &[0; 8]);
    ask(&mut nic, &valid);
    let forged_answer = [&valid[..19], &[2], &valid[20..]].concat();
    let foreign = [&valid[..14], &[0; 46]].concat();
    nic.send_all(
        Header::default(),
        &[forged_answer, foreign, valid[..33].to_vec(), tagged(5, &valid)],
    );
    host.wait_for_counter("b", "tx_dropped_malformed", 4);
    assert_eq!((neighbour.try_receive(), nic.try_receive()), (None, None));
}
