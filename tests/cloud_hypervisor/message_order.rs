//! What cloud-hypervisor sends, in its order, from our own front end.

use std::os::fd::AsRawFd;
use std::path::Path;

use gangway_pmd::raw::{Ring, SharedMemory};
use gangway_rig::{InflightFile, wait_until};
use vhost::VhostBackend;
use vhost::vhost_user::message::{VhostUserHeaderFlag, VhostUserInflight};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vmm_sys_util::eventfd::EventFd;

use crate::support::*;

/// VERSION_1 and the protocol features, with ACCESS_PLATFORM as for a confidential VM.
const FEATURES: u64 = 1 << 32 | 1 << 30 | 1 << 33;
const RING_SIZE: u16 = 16;

struct Vmm {
    frontend: Frontend,
    protocol: Protocol,
    memory: SharedMemory,
    /// Each with its kick and its call.
    queues: Vec<(Ring, [EventFd; 2])>,
    log: Option<InflightFile>,
}

impl Vmm {
    fn connect(socket: &Path, queues: usize) -> Self {
        let mut frontend = greet(socket);
        let wanted = Protocol::MQ
            | Protocol::CONFIG
            | Protocol::CONFIGURE_MEM_SLOTS
            | Protocol::REPLY_ACK
            | Protocol::INFLIGHT_SHMFD
            | Protocol::LOG_SHMFD
            | Protocol::DEVICE_STATE;
        let protocol = frontend.get_protocol_features().unwrap() & wanted;
        frontend.set_protocol_features(protocol).unwrap();
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        assert!(frontend.get_queue_num().unwrap() >= queues as u64);
        let memory = guest_memory();
        let queue = |_| {
            (
                Ring::new(&memory, RING_SIZE, FEATURES, 0).unwrap(),
                [(); 2].map(|()| EventFd::new(0).unwrap()),
            )
        };
        Self { frontend, protocol, queues: (0..queues).map(queue).collect(), memory, log: None }
    }

    /// It does not ask for the protocol features again.
    fn reconnect(&mut self, socket: &Path) {
        self.frontend = greet(socket);
        self.frontend.set_protocol_features(self.protocol).unwrap();
        self.frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        self.activate();
    }

    fn activate(&mut self) {
        let frontend = &mut self.frontend;
        frontend.set_features(FEATURES).unwrap();
        frontend.set_mem_table(&[self.memory.describe()]).unwrap();
        (0..self.queues.len()).for_each(|index| frontend.set_vring_num(index, RING_SIZE).unwrap());
        if self.protocol.contains(Protocol::INFLIGHT_SHMFD) {
            let log = self.log.get_or_insert_with(|| {
                let wish = VhostUserInflight::new(0, 0, self.queues.len() as u16, RING_SIZE);
                let (place, file) = frontend.get_inflight_fd(&wish).unwrap();
                InflightFile { place, file }
            });
            frontend.set_inflight_fd(&log.place, log.file.as_raw_fd()).unwrap();
        }
        for (index, (ring, [kick, call])) in self.queues.iter().enumerate() {
            frontend.set_vring_addr(index, &self.memory.describe_ring(ring.parts())).unwrap();
            let available_index = self.memory.load(ring.parts().available + 2).unwrap();
            frontend.set_vring_base(index, available_index).unwrap();
            frontend.set_vring_call(index, call).unwrap();
            frontend.set_vring_kick(index, kick).unwrap();
        }
        self.enable(true);
    }

    fn enable(&mut self, on: bool) {
        (0..self.queues.len()).for_each(|index| self.frontend.set_vring_enable(index, on).unwrap());
    }

    /// Offers a chain, and returns the address of its writable bytes.
    fn offer(&mut self, queue: usize, output: &[u8], room: u32) -> u64 {
        let buffers = [output.len() as u32, room].map(|len| self.memory.allocate(len).unwrap());
        self.memory.write(buffers[0].address, output).unwrap();
        let (ring, [kick, _]) = &mut self.queues[queue];
        ring.add(&buffers[..1], &buffers[1..]).map(|_| ring.publish()).unwrap();
        kick.write(1).unwrap();
        buffers[1].address
    }

    fn assert_completes(&mut self, queue: usize, written: u32) {
        let mut completion = None;
        wait_until("the chain comes back", || {
            completion = self.queues[queue].0.pop().unwrap();
            completion.is_some()
        });
        assert_eq!(completion.unwrap().written, written);
    }
}

fn greet(socket: &Path) -> Frontend {
    let frontend = Frontend::connect(socket, 4).unwrap();
    frontend.set_owner().unwrap();
    assert_eq!(frontend.get_features().unwrap() & FEATURES, FEATURES);
    frontend
}

#[test]
fn a_disk_goes_through_a_crash_and_a_pause() {
    let store = FakeStore::new(image());
    let mut host = Host::start(&format!("--blk socket=disk.sock,path={}", store.path().display()));
    let mut vmm = Vmm::connect(&host.path("disk.sock"), 2);
    vmm.activate();
    let stall = store.stall();
    let in_flight = vmm.offer(1, &[0; 16], 513);
    host.kill_during(stall);
    let never_seen = vmm.offer(1, &[0; 16], 1025);
    host.start_again();
    vmm.reconnect(&host.path("disk.sock"));
    host.wait_for_log(REPLAY);
    host.wait_for_counter("disk", "reads", 2);

    vmm.enable(false);
    let while_paused = vmm.offer(0, &[0; 16], 513);
    vmm.enable(true);
    vmm.assert_completes(0, 513);
    for address in [in_flight, never_seen, while_paused] {
        assert_eq!(read(&vmm.memory, address, 512), image()[..512]);
    }
    assert_eq!(std::iter::from_fn(|| vmm.queues[1].0.pop().unwrap()).count(), 2);
}

#[test]
fn a_port_keeps_its_receive_buffers_and_uses_only_the_queues_that_have_some() {
    let mut host = Host::start("--net socket=net.sock --net socket=peer.sock");
    let mut vmm = Vmm::connect(&host.path("net.sock"), 4);
    let buffers = [(); 3].map(|()| vmm.offer(0, &[], 2048));
    vmm.activate();
    for (port, buffer) in (0..).zip(buffers) {
        let sent = Flow { ipv6: false, port }.frame(0, 1);
        Nic::connect(&host, "peer.sock", PLAIN).send(&sent);
        vmm.assert_completes(0, 12 + sent.len() as u32);
        assert_eq!(read(&vmm.memory, buffer + 12, sent.len() as u32), sent);

        host.process.kill();
        vmm.offer(1, &[&[0; 12], &frame(9, 1, 60)[..]].concat(), 0);
        host.start_again();
        vmm.reconnect(&host.path("net.sock"));
        vmm.assert_completes(1, 0);
    }
}
