//! Tells a VMM to read a device's configuration space again.

use std::os::fd::OwnedFd;
use std::sync::{Mutex, MutexGuard};

use rustix::net::{SendFlags, send};
use vhost::vhost_user::message::BackendReq;

use crate::version::VERSION;

#[derive(Default)]
pub struct ConfigNotice(Mutex<State>);

#[derive(Default)]
struct State {
    /// Kept open even for a device with no configuration: QEMU takes its closing for an error.
    channel: Option<OwnedFd>,
    is_unread: bool,
}

impl ConfigNotice {
    /// Call it after a change. Returns whether there was a VMM that takes notices.
    pub fn announce(&self) -> bool {
        self.state().is_unread = true;
        self.send()
    }

    /// For the start of a device, since QEMU ignores the notices that come before that.
    pub(crate) fn remind(&self) {
        if self.state().is_unread {
            self.send();
        }
    }

    pub(crate) fn mark_read(&self) {
        self.state().is_unread = false;
    }

    pub(crate) fn set_channel(&self, channel: Option<OwnedFd>) {
        // Closing a socket can wait, so that is not done under the lock.
        let old = std::mem::replace(&mut self.state().channel, channel);
        drop(old);
    }

    /// It asks for no reply and never waits. A channel that is full has a notice in it already.
    fn send(&self) -> bool {
        let header = [BackendReq::CONFIG_CHANGE_MSG.into(), VERSION, 0].map(u32::to_ne_bytes);
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let state = self.state();
        state.channel.as_ref().is_some_and(|to| send(to, header.as_flattened(), flags).is_ok())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }
}
