//! fio and a TCP stream in a Linux guest, each checking its data until it is told to stop.

use std::io::{Read, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;

use gangway_rig::{Guest, HOST_V4, PATIENCE, random_bytes, serve_once, wait_until};

const CHUNK_LEN: usize = 64 << 10;

pub trait Shell {
    /// Runs one line, which must succeed, and returns its output.
    fn run(&mut self, line: &str) -> String;
}

impl Shell for Guest {
    fn run(&mut self, line: &str) -> String {
        Guest::run(self, line)
    }
}

pub struct GuestLoad {
    /// The chunks that have come back. The stream ends once it has the only one.
    echoes: Arc<AtomicU64>,
    stream: JoinHandle<()>,
}

impl GuestLoad {
    /// Loads the first 4 MiB of every disk.
    pub fn start(guest: &mut impl Shell) -> Self {
        let echoes = Arc::new(AtomicU64::new(0));
        let count = Arc::clone(&echoes);
        let (address, stream) = serve_once(HOST_V4, move |mut stream| {
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            while Arc::strong_count(&count) > 1 {
                let (sent, mut echo) =
                    (random_bytes(fastrand::u64(..), CHUNK_LEN), vec![0; CHUNK_LEN]);
                stream.write_all(&sent).and_then(|()| stream.read_exact(&mut echo)).unwrap();
                assert!(echo == sent, "the stream was corrupted");
                count.fetch_add(1, Relaxed);
            }
        });
        guest.run(&format!("nc {HOST_V4} {} -e cat >/dev/null 2>&1 &", address.port()));
        // Each pass has a pattern of its own, so that a lost write shows.
        guest.run(
            "(pass=1000; until [ -e /tmp/stop ]; do pass=$((pass + 1)); \
                fio --ioengine=libaio --direct=1 --iodepth=32 --rw=randwrite --bsrange=4k-64k --size=4M \
                    --randseed=$pass --fsync=64 --verify=pattern --verify_pattern=0x$pass%o \
                    --verify_fatal=1 --verify_state_save=0 --output=/tmp/fio.txt \
                    $(for disk in /dev/vd?; do echo --name=$disk --filename=$disk; done) || { touch /tmp/failed; break; }; \
             done; touch /tmp/ended) >/tmp/errors.txt 2>&1 &",
        );
        let load = Self { echoes, stream };
        load.assert_goes_on(guest);
        load
    }

    /// Waits until the stream and every disk have moved.
    pub fn assert_goes_on(&self, guest: &mut impl Shell) {
        let goal = self.echoes.load(Relaxed) + 2;
        guest.run(
            "for disk in /sys/block/vd?; do moved() { awk '{ print $1 + $5 }' $disk/stat; }; goal=$(($(moved) + 40)); \
             until [ $(moved) -ge $goal ] || [ -e /tmp/ended ]; do sleep 0.1; done; done; \
             cat /tmp/errors.txt; test ! -e /tmp/ended",
        );
        wait_until("the stream goes on", || {
            assert!(!self.stream.is_finished(), "the stream has broken");
            self.echoes.load(Relaxed) >= goal
        });
    }

    pub fn finish(self, guest: &mut impl Shell) {
        self.assert_goes_on(guest);
        drop(self.echoes);
        self.stream.join().expect("the stream has broken");
        guest.run("touch /tmp/stop; until [ -e /tmp/ended ]; do sleep 0.1; done; cat /tmp/errors.txt; test ! -e /tmp/failed");
        // The first is Linux's word for a second completion.
        assert_eq!(guest.run("dmesg | grep -E 'is not a head|out of range|I/O error' || true"), "");
    }
}
