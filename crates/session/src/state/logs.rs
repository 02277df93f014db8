//! The two logs that a VMM shares with us: of requests in flight, and of pages written.

use std::sync::Arc;

use gangway_vring::{DirtyLog, InflightLog, Journal, Queue};

use super::Session;
use super::negotiation::VHOST_F_LOG_ALL;
use crate::Arrival;
use crate::error::Refusal;

impl Session<'_> {
    pub(crate) fn change_inflight_log(&mut self, log: InflightLog) -> Result<(), Refusal> {
        self.detach_all();
        self.device.restore_state(log.device_state());
        self.inflight_log = Some(log);
        self.attach_all()
    }

    pub(crate) fn save_device_state(&self) {
        self.inflight_log.iter().for_each(|log| log.set_device_state(self.device.saved_state()));
    }

    pub(crate) fn change_dirty_log(&mut self, log: DirtyLog) -> Result<(), Refusal> {
        self.detach_all();
        // In the middle of a migration, QEMU starts a port's queues a moment before it sends their
        // log. We no longer know what they wrote meanwhile.
        for queue in &mut self.queues {
            if queue.start_under_old_log.take().is_some_and(|start| start != queue.base) {
                log.mark_all(&self.memory);
            }
        }
        self.dirty_log = Some(Arc::new(log));
        self.attach_all()
    }

    /// Whether the guest is being migrated.
    pub(super) fn is_logging(&self) -> bool {
        self.features.has(VHOST_F_LOG_ALL) && self.dirty_log.is_some()
    }

    /// Asks the device whether it serves this guest, and then marks the inflight log as the device's.
    pub(super) fn admit_guest(&mut self) -> Result<(), Refusal> {
        let log = self.inflight_log.as_ref();
        let guest = Arrival {
            log: log.map(InflightLog::id),
            stamp: log.map(InflightLog::stamp).unwrap_or_default(),
            memory: self.memory.first_file(),
        };
        self.device.arrive(guest).map_err(Refusal::Device)?;
        log.inspect(|log| log.set_stamp(self.device.stamp()));
        Ok(())
    }

    /// Finds out where a ring goes on, and has it keep the logs.
    pub(super) fn take_over(&mut self, index: usize, ring: &mut Queue) {
        let (status, setup) = (self.device.status(), &self.queues[index]);
        if !setup.base_is_ours {
            ring.find_position(self.completes_in_order());
        }
        if let Some(log) = self.dirty_log.as_ref().filter(|_| self.is_logging()) {
            if !log.covers(&self.memory) {
                status.warn("the VMM's dirty log is too small for the guest's memory");
            }
            ring.track_writes(Arc::clone(log), setup.used_address_in_log);
        }
        let size = setup.layout.size;
        if let Some(journal) = self.inflight_log.as_ref().and_then(|log| log.journal(index, size)) {
            match ring.keep_journal(journal) {
                Some(0) => {}
                Some(_) => status.info(format_args!("queue {index} repeats unfinished requests")),
                None => {
                    status.warn(format_args!("queue {index} is not the one in the inflight log"))
                }
            }
        } else {
            if self.inflight_log.is_some() {
                status.warn(format_args!(
                    "queue {index} does not fit the inflight log, and would not survive a crash"
                ));
            }
            if self.device.may_hand_requests_back() {
                ring.keep_journal(Journal::private(size as u16));
            }
        }
        if !setup.base_is_ours && self.features.has(VHOST_F_LOG_ALL) {
            self.queues[index].start_under_old_log = Some(ring.base());
        }
    }
}
