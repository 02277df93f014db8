//! A TAP's readers, and its filter. Together they decide whether frames may go straight into a guest.

use std::fs::File;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use gangway_poll::TaskHandle;

use crate::egress::TapWriter;
use crate::forward::{Egress, Forwarder};
use crate::ingress::{Reader, SoleTaker, TapReader};
use crate::options::PortInfo;
use crate::sys::{Tap, has_interface, set_filter};

pub(super) struct TapControl {
    port: Arc<PortInfo>,
    forwarders: Arc<[TaskHandle<Forwarder>]>,
    /// Where the first queue is read.
    first_forwarder: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    tap: Option<Tap>,
    readers: Vec<TaskHandle<Reader<TapReader>>>,
    is_stopped: bool,
    taker: Option<SoleTaker>,
    /// A capture should show the frames for wrong addresses too.
    observers: usize,
}

impl State {
    fn taker_in_force(&self) -> Option<SoleTaker> {
        // A macvtap has no filter.
        let can_filter = self.tap.as_ref().is_some_and(|tap| !tap.is_macvtap);
        self.taker.filter(|taker| self.observers == 0 && (can_filter || taker.mac.is_none()))
    }

    fn tell_readers(&self, taker: Option<SoleTaker>) {
        for reader in &self.readers {
            reader.call(move |reader, cx| reader.wire.set_sole_taker(taker, cx.now));
        }
    }
}

impl TapControl {
    pub(super) fn new(
        port: Arc<PortInfo>,
        forwarders: Arc<[TaskHandle<Forwarder>]>,
        first_forwarder: usize,
    ) -> Self {
        Self { port, forwarders, first_forwarder, state: Mutex::default() }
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

    pub(super) fn has_tap(&self) -> bool {
        let file = self.state().tap.as_ref().map(|tap| Arc::clone(&tap.readers[0]));
        file.is_some_and(|file| has_interface(&file))
    }

    pub(super) fn plug(&self, tap: Option<Tap>) {
        let mut state = self.state();
        let old = if state.is_stopped { tap } else { self.replace(&mut state, tap) };
        // Closing a TAP takes a while.
        drop((state, old));
    }

    /// Leaves the TAP with no filter, and takes no other.
    pub(super) fn stop(&self) {
        self.set_sole_taker(None);
        let mut state = self.state();
        state.is_stopped = true;
        let old = self.replace(&mut state, None);
        drop((state, old));
    }

    fn replace(&self, state: &mut State, tap: Option<Tap>) -> Option<Tap> {
        state.readers.drain(..).for_each(|reader| drop(reader.detach()));
        self.port.status.connected.store(tap.is_some(), Relaxed);
        let in_turn = || {
            let all = self.forwarders.iter().cycle();
            all.skip(self.first_forwarder).take(self.forwarders.len())
        };
        for (position, forwarder) in in_turn().enumerate() {
            let egress = tap.as_ref().map_or(Egress::Unplugged, |tap| {
                let file = Arc::clone(&tap.writers[position % tap.writers.len()]);
                Egress::Tap(TapWriter::new(file, tap.capabilities))
            });
            let number = self.port.number;
            forwarder.call(move |it, _| std::mem::replace(&mut it.ports[number].egress, egress));
        }
        let read = |(forwarder, file): (_, &Arc<File>)| {
            Reader::start(TapReader::new(Arc::clone(file)), Arc::clone(file), forwarder, &self.port)
        };
        state.readers = in_turn().zip(tap.iter().flat_map(|tap| &tap.readers)).map(read).collect();
        let old = std::mem::replace(&mut state.tap, tap);
        self.enforce(state, None);
        old
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state();
        let before = state.taker_in_force();
        change(&mut state);
        self.enforce(&state, before);
    }

    fn enforce(&self, state: &State, before: Option<SoleTaker>) {
        let taker = state.taker_in_force();
        let Some(tap) = state.tap.as_ref().filter(|_| taker != before) else { return };
        state.tell_readers(None);
        let [old, new] = [before, taker].map(|taker| taker?.mac);
        match if old == new { Ok(()) } else { set_filter(&tap.readers[0], new) } {
            Ok(()) => state.tell_readers(taker),
            Err(error) => {
                self.port.status.warn(format_args!("cannot change the TAP's filter: {error}"));
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}
