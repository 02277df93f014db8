//! Kills a device between any two of its stores, again and again, and checks what the driver sees.
//!
//! The device is a child process that runs one instruction at a time.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use fastrand::Rng;
use gangway_pmd::raw::{Buffer, Ring, SharedMemory};
use gangway_vring::{
    GuestMemory, InflightLog, LogShape, Queue, RegionLayout, RingFeatures, RingLayout,
};
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};
use virtio_bindings::virtio_config::{VIRTIO_F_IN_ORDER, VIRTIO_F_RING_PACKED};

const SIZE: u16 = 8;
const SHAPE: LogShape = LogShape { queues: 1, ring_size: SIZE };
const MEMORY_LEN: u64 = 1024;
const LIVES: usize = 250;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Completes in any order, with a log.
    Disk,
    Receiver,
    Sender,
}

struct Driver {
    kind: Kind,
    features: RingFeatures,
    memory: SharedMemory,
    ring: Ring,
    log: File,
    /// By head: the chain's serial number, and the buffer that holds it.
    lent: HashMap<u16, (u32, Buffer)>,
    spare: Vec<Buffer>,
    serial: u32,
}

impl Driver {
    fn new(kind: Kind, packed: bool, in_order: bool) -> Self {
        let memory = SharedMemory::new(0, MEMORY_LEN as usize).unwrap();
        let bits =
            u64::from(packed) << VIRTIO_F_RING_PACKED | u64::from(in_order) << VIRTIO_F_IN_ORDER;
        Self {
            kind,
            features: RingFeatures { packed, in_order, ..RingFeatures::default() },
            ring: Ring::new(&memory, SIZE, bits, 0).unwrap(),
            spare: (0..SIZE).map(|_| memory.allocate(64).unwrap()).collect(),
            memory,
            log: InflightLog::create_file(SHAPE).unwrap(),
            lent: HashMap::new(),
            serial: 0,
        }
    }

    /// Takes back what is done, and offers chains of one to three buffers.
    fn work(&mut self, random: &mut Rng) {
        while let Some(completion) = self.ring.pop().unwrap() {
            let (serial, buffer) = self.lent.remove(&completion.head).unwrap();
            let written = if self.kind == Kind::Sender { 0 } else { length_for(serial) };
            // A port completes a torn batch as empty.
            let is_dropped = self.kind == Kind::Receiver && completion.written == 0;
            assert!(completion.written == written || is_dropped, "{completion:?} for {serial}");
            assert!(
                self.kind == Kind::Disk || self.lent.values().all(|&(other, _)| other > serial)
            );
            self.spare.push(buffer);
        }
        while self.ring.free_descriptors() > 0 && random.u8(..8) > 0 {
            let buffer = self.spare.pop().unwrap();
            self.serial += 1;
            self.memory.write(buffer.address, &self.serial.to_le_bytes()).unwrap();
            let chain = vec![buffer; random.u16(1..=3).min(self.ring.free_descriptors()).into()];
            let (output, input) =
                chain.split_at(if self.kind == Kind::Sender { chain.len() } else { 0 });
            self.lent.insert(self.ring.add(output, input).unwrap(), (self.serial, buffer));
        }
        self.ring.publish();
    }

    /// The rings and the log.
    fn shared_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; (MEMORY_LEN + SHAPE.file_len()) as usize];
        let (memory, log) = bytes.split_at_mut(MEMORY_LEN as usize);
        self.memory.read(0, memory).unwrap();
        self.log.read_exact_at(log, 0).unwrap();
        bytes
    }

    /// A device that knows no more than a new process would. `ready` comes before its first store.
    fn start_device(&self, ready: fn()) -> Queue {
        let mut memory = GuestMemory::default();
        let region =
            RegionLayout { guest_address: 0, vmm_address: 0, file_offset: 0, size: MEMORY_LEN };
        memory.add(region, self.memory.file().try_clone().unwrap()).unwrap();
        let parts = self.ring.parts();
        let (descriptors, available, used) = (parts.descriptors, parts.available, parts.used);
        let layout = RingLayout { size: SIZE.into(), descriptors, available, used };
        let mut queue = Queue::new(Arc::new(memory), layout, self.features, 0x8000).unwrap();
        let log =
            InflightLog::open(self.log.try_clone().unwrap(), 0, SHAPE.file_len(), SHAPE).unwrap();
        let journal = log.journal(0, SIZE.into()).unwrap();
        ready();
        queue.find_position(self.kind != Kind::Disk);
        if self.kind == Kind::Disk {
            queue.keep_journal(journal).unwrap();
        }
        queue
    }

    /// Serves all that is in the ring.
    fn serve(&self, mut queue: Queue, random: &mut Rng) {
        let (mut accepted, mut last_serial) = (Vec::with_capacity(SIZE.into()), 0);
        queue.fill(SIZE.into()).unwrap();
        while !queue.window().is_empty() || !accepted.is_empty() {
            if let Some(chain) = queue.window().chain(0) {
                let (mut bytes, mut serial) = (
                    if self.kind == Kind::Sender { chain.readable } else { chain.writable },
                    [0; 4],
                );
                bytes.read(&mut serial);
                let serial = u32::from_le_bytes(serial);
                assert!(std::mem::replace(&mut last_serial, serial) < serial, "out of order");
                match self.kind {
                    Kind::Disk => accepted.push((queue.accept().unwrap(), serial)),
                    Kind::Sender => queue.complete_read(random.usize(1..4)),
                    Kind::Receiver => queue.complete_written(1, length_for(serial)),
                }
            }
            if !accepted.is_empty() && random.bool() {
                let (receipt, serial) = accepted.swap_remove(random.usize(..accepted.len()));
                queue.answer(receipt, length_for(serial));
            }
            if random.u8(..3) == 0 {
                queue.publish();
            }
        }
        queue.publish();
    }

    /// Lets a device change the shared bytes up to `stores` times. Returns whether it was cut short.
    fn run_device(&self, mut stores: usize, random: &mut Rng) -> bool {
        // SAFETY: the child takes no lock but the allocator's, which the C library resets.
        let ForkResult::Parent { child } = unsafe { fork() }.unwrap() else {
            let life = std::panic::AssertUnwindSafe(|| {
                let queue = self.start_device(|| {
                    ptrace::traceme().and_then(|()| raise(Signal::SIGSTOP)).unwrap()
                });
                self.serve(queue, random);
            });
            // SAFETY: the process ends here.
            unsafe { libc::_exit(std::panic::catch_unwind(life).is_err().into()) }
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Stopped(child, Signal::SIGSTOP)));
        let mut seen = self.shared_bytes();
        while stores > 0 {
            ptrace::step(child, None).unwrap();
            match waitpid(child, None).unwrap() {
                WaitStatus::Stopped(_, Signal::SIGTRAP) => {}
                ending => {
                    assert_eq!(ending, WaitStatus::Exited(child, 0));
                    return false;
                }
            }
            let now = self.shared_bytes();
            stores -= usize::from(now != seen);
            seen = now;
        }
        kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None)).unwrap();
        true
    }
}

fn length_for(serial: u32) -> u32 {
    1 + serial % 61
}

fn survives(kind: Kind, packed: bool, in_order: bool) {
    // Each step is a switch between the two processes, which is far cheaper on one CPU.
    let mut here = rustix::thread::CpuSet::new();
    here.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &here).unwrap();

    let (mut driver, mut random) = (Driver::new(kind, packed, in_order), Rng::with_seed(1));
    let mut deaths = 0;
    for _ in 0..LIVES {
        driver.work(&mut random);
        // Short lives end in the middle of a recovery.
        let most = if kind == Kind::Disk && random.bool() { 60 } else { 9 };
        deaths += usize::from(driver.run_device(random.usize(1..most), &mut random.fork()));
    }
    driver.serve(driver.start_device(|| ()), &mut random);
    let offered = driver.serial;
    driver.work(&mut random);
    assert!(driver.lent.values().all(|&(serial, _)| serial > offered), "a chain was lost");
    assert!(
        deaths > LIVES / 5 && offered > 10 * u32::from(SIZE),
        "{deaths} deaths, {offered} chains"
    );
}

#[test]
fn a_split_ring_with_a_log_completes_each_chain_once_and_repeats_in_order() {
    survives(Kind::Disk, false, false);
}

#[test]
fn a_packed_ring_with_a_log_does_the_same() {
    survives(Kind::Disk, true, false);
}

#[test]
fn a_port_needs_no_log() {
    for (packed, in_order) in [(false, true), (true, false), (true, true)] {
        survives(Kind::Receiver, packed, in_order);
        survives(Kind::Sender, packed, in_order);
    }
}
