//! The host rewrites the pool while the guest works on it.

use std::io::{Read, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

use gangway_probe::Suite::{self, *};
use gangway_probe::{Verdict, judge, payload};
use gangway_rig::{GuestConfig, HOST_V4, serve_once, wait_until};

use super::disks;
use super::lab::*;
use super::tls::*;
use crate::support::meanwhile;

const ROUNDS: usize = 30;
const RECORD_LEN: usize = 4096;
const BAD_MESSAGE: &str = "Cut(\"Bad message (os error 74)\")";

/// Where the middle of `record` lies in the pool, once it has arrived.
fn locate(Lab { memory, pool, .. }: &Lab, record: &[u8]) -> usize {
    let mut place = None;
    wait_until("the record is in shared memory", || {
        // A frame or a buffer may end within either sample, but not within both.
        place = [2000, 2200].into_iter().find_map(|at| memory.find(&record[at..at + 16]));
        place.is_some()
    });
    place.filter(|place| pool.contains(place)).expect("the record was bounced")
}

/// Keeps flipping one bit of a record. A cipher that loads it twice passes wrong data one time in four.
fn flip_while_it_is_decrypted(lab: &mut Lab, suite: Suite) -> String {
    let (address, server) = serve_once(HOST_V4, move |stream| {
        let (mut tls, mut record) = (accept(stream, suite), Vec::new());
        tls.conn.writer().write_all(&payload(RECORD_LEN)).unwrap();
        tls.conn.write_tls(&mut record).unwrap();
        tls.sock.write_all(&record).unwrap();
        (tls, record)
    });
    start_paused(lab, &format!("probe receive {address} {RECORD_LEN} --tls {suite:?} --pause"));
    let (_open, record) = server.join().unwrap();
    let memory = lab.memory.clone();
    let byte = memory.byte(locate(lab, &record));
    meanwhile(|| _ = byte.fetch_xor(1, Relaxed), || resume(lab))
}

/// Flips a bit as soon as it is written. A cipher that loads it back signs the forgery.
fn flip_while_it_is_encrypted(lab: &mut Lab, suite: Suite) -> Verdict {
    let (first_record, arrived) = mpsc::channel();
    let (address, server) = serve_once(HOST_V4, move |stream| {
        let (tls, mut record) = (accept(stream, suite), vec![0; RECORD_LEN]);
        wait_until("the first record arrives", || {
            tls.sock.peek(&mut record).unwrap() == RECORD_LEN
        });
        first_record.send(record).unwrap();
        judge(tls, 2 * RECORD_LEN)
    });
    // On one CPU, the second record follows the first in the pool.
    let job =
        format!("probe send {address} {} --piece {RECORD_LEN} --tls {suite:?}", 2 * RECORD_LEN);
    start_paused(lab, &format!("taskset 1 {job} --pause"));
    let memory = lab.memory.clone();
    let byte = memory.byte(locate(lab, &arrived.recv().unwrap()) + RECORD_LEN);
    let (old, mut flipped) = (byte.load(Relaxed), false);
    let flip_once = || {
        if !flipped && byte.load(Relaxed) != old {
            byte.fetch_xor(1, Relaxed);
            flipped = true;
        }
    };
    meanwhile(flip_once, || resume(lab));
    server.join().unwrap()
}

pub fn assert_flips_are_refused(lab: &mut Lab, suite: Suite) {
    let mut verdicts: Vec<_> =
        (0..ROUNDS).map(|_| flip_while_it_is_decrypted(lab, suite)).collect();
    verdicts.sort();
    verdicts.dedup();
    assert_eq!(verdicts, [BAD_MESSAGE, "Intact"], "{suite:?}");

    if suite != Tls13Chacha {
        let verdicts: Vec<_> =
            (0..ROUNDS).map(|_| flip_while_it_is_encrypted(lab, suite)).collect();
        assert!(!verdicts.contains(&Verdict::Wrong), "{suite:?}: {verdicts:?}");
        let refused = Verdict::Cut(rustls::Error::DecryptError.to_string());
        assert!(verdicts.contains(&refused), "{suite:?}: no flip came in time: {verdicts:?}");
    }
}

#[test]
#[ignore = "make test-guest, with an older CPU"]
fn a_bit_that_changes_under_the_cipher_never_gives_wrong_data() {
    // The newest CPU has its turn in `hardware`.
    for (cpu, suite) in [(AESNI_CPU, Tls12Aes256), (PLAIN_CPU, Tls13Chacha)] {
        assert_flips_are_refused(&mut Lab::start(GuestConfig { cpu, ..WITH_POOL }), suite);
    }
}

/// Writes noise all over the pool, half of it where the headers of a received frame would be.
fn scribble(lab: &Lab, pause: Duration) -> impl FnMut() + Send + use<> {
    let (memory, pool, mut random) = (lab.memory.clone(), lab.pool.clone(), fastrand::Rng::new());
    move || {
        for _ in 0..1000 {
            let within = if random.bool() { 96 } else { 4096 };
            let offset = random.usize(pool.clone()) / 4096 * 4096 + random.usize(..within);
            memory.byte(offset).store(random.u8(..), Relaxed);
        }
        std::thread::sleep(pause);
    }
}

#[test]
#[ignore = "make test-guest"]
fn noise_all_over_the_pool_gives_errors_but_no_wrong_data_and_no_crash() {
    let mut lab = Lab::start(WITH_POOL);
    let (len, mut refusals) = (2 * MIB, 0);
    for pause in [0, 1, 10, 100].map(Duration::from_millis) {
        for suite in [Tls13Aes128, Tls12Aes256, Tls13Chacha] {
            let (go, wait) = mpsc::channel();
            let (address, _server) = serve_once(HOST_V4, move |stream| {
                let tls = accept(stream, suite);
                wait.recv().map(|()| send_all(tls, len))
            });
            start_paused(
                &mut lab,
                &format!("probe receive {address} {len} --tls {suite:?} --timeout 3 --pause"),
            );
            let verdict = meanwhile(scribble(&lab, pause), || {
                go.send(()).unwrap();
                resume(&mut lab)
            });
            assert!(verdict == "Intact" || verdict.starts_with("Cut("), "{verdict}");
            refusals += usize::from(verdict == BAD_MESSAGE);
        }
    }
    assert!(refusals > 0, "the noise hit no record");

    // XTS has no authentication, so all that is asked of the disk is that the guest lives.
    disks::format(&mut lab.guest, "/dev/vda", "");
    let (address, _server) = serve_once(HOST_V4, |mut stream| {
        std::io::copy(&mut std::io::repeat(0).take(64 * MIB as u64), &mut stream)
    });
    meanwhile(scribble(&lab, Duration::ZERO), || {
        lab.run(&format!(
            "timeout 5 nc {} {} >/dev/null & timeout 5 ping -q -A -s 20000 {HOST_V4} & \
             dd if=/dev/mapper/secret of=/dev/mapper/secret bs=1M count=32 iflag=direct oflag=direct; wait",
            address.ip(),
            address.port()
        ))
    });

    // The noise may have changed what the guest knows of its neighbours.
    lab.run("/sbin/ip neighbour flush all");
    upload(&mut lab, HOST_V4, Tls13Aes128, len, "sendmsg");
    download(&mut lab, HOST_V4, Tls13Aes128, len, "");
    disks::assert_zero_copy(&mut lab, "after the noise");
}
