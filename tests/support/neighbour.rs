//! A healthy tenant whose disk and network traffic is checked for as long as a test runs.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use gangway_rig::frames::frame;
use gangway_rig::nic::{Nic, PLAIN};
use gangway_rig::{Daemon, DiskLoad, wait_until};

pub struct Neighbour {
    /// The thread ends once it has the only one.
    rounds: Arc<AtomicU64>,
    thread: JoinHandle<()>,
}

impl Neighbour {
    /// Makes its image, and returns its devices.
    pub fn prepare(directory: &Path) -> &'static str {
        let image = File::create(directory.join("neighbour.img")).unwrap();
        image.set_len(DiskLoad::LEN as u64).unwrap();
        "--blk socket=neighbour.sock,path=neighbour.img \
         --net socket=east.sock,switch=neighbours,mac=02:00:00:00:00:01 \
         --net socket=west.sock,switch=neighbours,mac=02:00:00:00:00:02"
    }

    pub fn start(daemon: &Daemon) -> Self {
        let mut disk = DiskLoad::connect(&daemon.path("neighbour.sock"), false, 0);
        let [mut east, mut west] =
            ["east.sock", "west.sock"].map(|socket| Nic::connect(daemon, socket, PLAIN));
        let (rounds, image) = (Arc::new(AtomicU64::new(0)), daemon.path("neighbour.img"));
        let count = Arc::clone(&rounds);
        let thread = thread::spawn(move || {
            while Arc::strong_count(&count) > 1 {
                disk.run(2);
                let sent = frame(1, 2, fastrand::usize(60..1500));
                east.send(&sent);
                assert_eq!(west.receive(), sent);
                count.fetch_add(1, Relaxed);
            }
            disk.assert_stored_in(&image);
        });
        let neighbour = Self { rounds, thread };
        neighbour.assert_is_served();
        neighbour
    }

    #[track_caller]
    pub fn assert_is_served(&self) {
        let goal = self.rounds.load(Relaxed) + 20;
        wait_until("the neighbour is served", || {
            assert!(!self.thread.is_finished(), "the neighbour has failed");
            self.rounds.load(Relaxed) >= goal
        });
    }

    pub fn finish(self) {
        self.assert_is_served();
        drop(self.rounds);
        self.thread.join().expect("the neighbour has failed");
    }
}
