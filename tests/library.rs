//! The poll-mode library over vhost-user. `guest_kernel::direct_io` has it over PCI, with Linux's ciphers.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::unix::fs::FileExt;

use gangway_pmd::{
    Address, CryptoThread, Disk, Error, Link, MAX_FRAME_LEN, Port, Request, SectorCipher, Stack,
};
use gangway_rig::{Network, PATIENCE, random_bytes};

use crate::support::{Host, IMAGE_LEN, frame, image};

fn at(host: &Host, socket: &str) -> Address {
    host.path(socket).to_str().unwrap().parse().unwrap()
}

#[track_caller]
fn spin<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = std::time::Instant::now();
    loop {
        assert!(start.elapsed() < PATIENCE);
        if let Some(outcome) = attempt() {
            return outcome;
        }
    }
}

#[test]
fn each_thread_has_a_queue_of_a_disk_and_none_is_interrupted() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,queues=2");
    assert!(matches!(Disk::open(&at(&host, "disk.sock"), 3), Err(Error::TooFewQueues)));
    let (data, half) = (random_bytes(2, IMAGE_LEN), IMAGE_LEN / 2);
    std::thread::scope(|scope| {
        for (mut disk, start) in
            Disk::open(&at(&host, "disk.sock"), 2).unwrap().into_iter().zip([0, half])
        {
            let data = &data[start..][..half];
            scope.spawn(move || {
                let mut old = vec![0; half - 512];
                disk.read(start as u64, &mut old).unwrap();
                assert!(old == image()[start..][..half - 512] && disk.size() == IMAGE_LEN as u64);
                disk.write(start as u64, data).and_then(|()| disk.flush()).unwrap();
            });
        }
    });
    assert!(std::fs::read(host.path("disk.img")).unwrap() == data);
    assert_eq!(["flushes", "interrupts"].map(|name| host.counter("disk", name)), [2, 0]);
}

#[test]
fn bursts_of_jumbo_frames_cross_in_pieces_and_a_frame_that_is_too_long_is_refused() {
    let host = Host::start("--net socket=a.sock --net socket=b.sock");
    let open = |socket, len| Port::open_queues(&at(&host, socket), 1, len);
    assert!(matches!(open("a.sock", 16_001), Err(Error::Invalid(_))));
    let [(_, mut sender), (mut receiver, _)] =
        ["a.sock", "b.sock"].map(|socket| open(socket, 9018).unwrap().remove(0));
    let frames = [60, 9018, 1537, 4000, 9019, 60].map(|len| frame(2, 1, len));
    let mut send = |frames: &[Vec<u8>]| sender.send(frames.iter().map(|it| it.chunks(1000)));
    assert_eq!(send(&frames).unwrap(), 4);
    assert!(matches!(send(&frames[4..]), Err(Error::Invalid(_))));
    for expected in &frames[..4] {
        assert_eq!(spin(|| receiver.receive().unwrap().lengths().next()), expected.len());
        let (mut arrival, mut got) =
            (receiver.receive().unwrap().next().unwrap(), Vec::<u8>::new());
        while arrival.unread() > 0 {
            let mut room = [0; 2048];
            let len = arrival.read(&mut room);
            got.extend(&room[..len]);
        }
        assert!(got == *expected);
    }
}

#[test]
fn requests_finish_by_their_tags_and_bad_ones_never_start() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,readonly=on");
    let mut disk = Disk::open(&at(&host, "disk.sock"), 1).unwrap().remove(0);
    let end = IMAGE_LEN as u64;
    let reads = [(1, 512), (0, 100), (0, 0), (0, 64 << 10), (end, 512), (!511, 1024)];
    let bad = reads.map(|(offset, len)| Request::Read { offset, len });
    for request in bad.into_iter().chain([Request::Write { offset: 0, data: &[0; 512] }]) {
        assert!(matches!(disk.start(request, 0), Err(Error::Invalid(_))), "{request:?}");
    }
    let offsets = (0..).map(|number| 4096 * number);
    let started = offsets
        .take_while(|&offset| disk.start(Request::Read { offset, len: 4096 }, offset).unwrap());
    assert_eq!(started.count(), 32);
    let expected = image();
    while disk.in_flight() > 0 {
        let is_right = spin(|| {
            disk.finish()
                .unwrap()
                .map(|done| done.outcome.unwrap() == &expected[done.tag as usize..][..4096])
        });
        assert!(is_right);
    }
}

#[test]
fn a_failed_read_is_an_error_and_the_next_write_is_encrypted() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,block-size=4K");
    let disk = Disk::open(&at(&host, "disk.sock"), 1).unwrap().remove(0);
    let mut disk =
        disk.with_cipher(SectorCipher::new(&random_bytes(3, 64), 512, 4096).unwrap()).unwrap();
    let file = std::fs::File::options().read(true).write(true).open(host.path("disk.img")).unwrap();
    file.set_len(1 << 20).unwrap();
    assert!(matches!(disk.read(0, &mut vec![0; 4 << 20]), Err(Error::Failed(1))));

    let (mut back, mut stored) = ([0; 4096], [0; 8192]);
    disk.write(0, &[7; 4096]).and_then(|()| disk.read(0, &mut back)).unwrap();
    file.read_exact_at(&mut stored, 0).unwrap();
    assert!(back == [7; 4096] && stored[..4096] == image()[..4096]);
    assert!(!stored.windows(8).any(|bytes| bytes == [7; 8]));
}

#[test]
fn frames_of_every_length_cross_in_order_also_through_a_thread() {
    let host = Host::start("--net socket=a.sock --net socket=b.sock");
    let [mut sender, receiver] =
        ["a.sock", "b.sock"].map(|socket| Port::open(&at(&host, socket), 1).unwrap().remove(0));
    let (mut receiver, mut room) = (CryptoThread::spawn(receiver).unwrap(), [0; MAX_FRAME_LEN]);
    let frames: Vec<_> = (14..=MAX_FRAME_LEN).map(|len| frame(1, 2, len)).collect();
    for burst in frames.chunks(200) {
        burst.iter().for_each(|frame| spin(|| sender.send(frame).unwrap().then_some(())));
        sender.flush().unwrap();
        for frame in burst {
            let len = spin(|| receiver.receive(&mut room).unwrap());
            assert_eq!(&room[..len], frame);
        }
    }
    assert!(matches!(sender.send(&[0; MAX_FRAME_LEN + 1]), Err(Error::Invalid(_))));
    assert!(receiver.send(&frame(2, 1, 60)).unwrap());
    let _port = receiver.stop();
    assert_eq!(spin(|| sender.receive(&mut room).unwrap()), 60);
    assert_eq!(["a", "b"].map(|name| host.counter(name, "interrupts")), [0, 0]);
}

#[test]
fn the_stack_connects_to_linux_and_learns_of_a_refusal() {
    let (network, host) =
        (Network::enter(), Host::start("--net socket=net.sock --uplink tap=tap0"));
    network.configure("tap0");
    let address = Ipv4Addr::new(192, 0, 2, 2);
    let identity = gangway_pmd::Host { mac: [2; 6], address, prefix_len: 24, gateway: None };
    let mut stack =
        Stack::new(Port::open(&at(&host, "net.sock"), 1).unwrap().remove(0), identity).unwrap();
    let server = SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 7);
    let settle =
        |stack: &mut Stack<Port>,
         call: &mut dyn FnMut(&mut Stack<Port>) -> std::io::Result<usize>| {
            spin(|| {
                stack.poll().unwrap();
                Some(call(stack).map_err(|error| error.kind()))
                    .filter(|outcome| *outcome != Err(ErrorKind::WouldBlock))
            })
        };
    let refused = stack.connect(server).unwrap();
    assert_eq!(
        settle(&mut stack, &mut |stack| stack.read(&refused, &mut [0])),
        Err(ErrorKind::ConnectionReset)
    );

    let (listener, data) = (TcpListener::bind(server).unwrap(), random_bytes(4, 4 << 20));
    let linux = std::thread::spawn(move || {
        let (mut stream, mut got) = (listener.accept().unwrap().0, Vec::new());
        stream.write_all(b"!").and_then(|()| stream.read_to_end(&mut got)).map(|_| got)
    });
    let (connection, mut sent) = (stack.connect(server).unwrap(), 0);
    assert_eq!(settle(&mut stack, &mut |stack| stack.read(&connection, &mut [0; 9])), Ok(1));
    while sent < data.len() {
        sent += settle(&mut stack, &mut |stack| stack.write(&connection, &data[sent..])).unwrap();
    }
    stack.close(connection);
    spin(|| stack.poll().map(|()| linux.is_finished().then_some(())).unwrap());
    assert!(linux.join().unwrap().unwrap() == data);
}
