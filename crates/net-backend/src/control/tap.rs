//! A TAP's readers, and its filter. Together they decide whether frames may go straight into a guest.

use std::fs::File;
use std::sync::{Arc, Mutex};

use gangway_poll::TaskHandle;
use gangway_session::DeviceStatus;

use crate::ingress::{Reader, SoleTaker, TapReader};
use crate::sys::tap::set_filter;

pub(super) struct TapControl {
    status: Arc<DeviceStatus>,
    state: Mutex<State>,
}

struct State {
    /// `None` once it has stopped.
    file: Option<Arc<File>>,
    readers: Vec<TaskHandle<Reader<TapReader>>>,
    taker: Option<SoleTaker>,
    /// A capture should show the frames for wrong addresses too.
    observers: usize,
}

impl State {
    fn taker_in_force(&self) -> Option<SoleTaker> {
        self.taker.filter(|_| self.observers == 0)
    }

    fn tell_readers(&self, taker: Option<SoleTaker>) {
        for reader in &self.readers {
            reader.call(move |reader, cx| reader.wire.set_sole_taker(taker, cx.now));
        }
    }
}

impl TapControl {
    pub(super) fn new(
        file: Arc<File>,
        readers: Vec<TaskHandle<Reader<TapReader>>>,
        status: Arc<DeviceStatus>,
    ) -> Self {
        Self {
            status,
            state: Mutex::new(State { file: Some(file), readers, taker: None, observers: 0 }),
        }
    }

    pub(super) fn set_sole_taker(&self, taker: Option<SoleTaker>) {
        self.change(|state| state.taker = taker);
    }

    pub(super) fn add_observer(&self) {
        self.change(|state| state.observers += 1);
    }

    pub(super) fn remove_observer(&self) {
        self.change(|state| state.observers -= 1);
    }

    /// Leaves the TAP with no filter, and no reader.
    pub(super) fn stop(&self) {
        self.set_sole_taker(None);
        self.change(|state| {
            state.readers.drain(..).for_each(|reader| drop(reader.detach()));
            state.file = None;
        });
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().expect("nothing panics under this lock");
        let before = state.taker_in_force();
        change(&mut state);
        let taker = state.taker_in_force();
        let Some(file) = state.file.as_ref().filter(|_| taker != before) else { return };
        state.tell_readers(None);
        match set_filter(file, taker.and_then(|taker| taker.mac)) {
            Ok(()) => state.tell_readers(taker),
            Err(error) => self.status.warn(format_args!("cannot change the TAP's filter: {error}")),
        }
    }
}
