//! Keeps a port joined to the host's interface of a given name, as that comes and goes.
//!
//! It looks a few times a second. A netlink socket would tell it sooner, but would also let whoever
//! breaks into the daemon change all of the host's network.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use gangway_net_backend::{IfMissing, Link, Location, Sighting, Tap, TapPort, join_bridge};
use gangway_session::{Condition, DeviceStatus, Trouble};
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::tap_notes::{Note, TapNote};
use crate::threads::off_thread;

const INTERVAL: Duration = Duration::from_millis(300);

/// What a keeper needs to look after a TAP. A NIC has none.
pub(super) struct TapSetup {
    pub(super) port: TapPort,
    pub(super) queues: usize,
    pub(super) bridge: Option<String>,
    pub(super) note: Note,
}

pub struct LinkKeeper {
    interface: Location,
    status: Arc<DeviceStatus>,
    tap: Option<TapSetup>,
    state: Mutex<State>,
}

/// The interface, and its bridge if it should have one.
#[derive(Clone, Copy, Default)]
struct View {
    interface: Sighting,
    bridge: Option<Sighting>,
}

#[derive(Clone, Default)]
struct State {
    /// As things were when the port was last joined to them.
    joined: View,
    latest: View,
    /// Why the last attempt to look or to join has failed.
    failure: Option<String>,
    /// The TAP that the port has is no longer the one of that name.
    has_moved: bool,
    /// An earlier daemon saw that happen, and this one has made a new TAP.
    is_stand_in: bool,
}

impl LinkKeeper {
    /// The port must have been joined to what is there now. It may block.
    pub(super) fn new(
        interface: Location,
        status: Arc<DeviceStatus>,
        tap: Option<TapSetup>,
    ) -> Arc<Self> {
        let is_stand_in = tap.as_ref().is_some_and(|tap| tap.note.read() == Some(TapNote::Moved));
        let keeper = Self { interface, status, tap, state: Mutex::default() };
        let view = keeper.look().unwrap_or_default();
        *keeper.state() = State { joined: view, latest: view, is_stand_in, ..State::default() };
        Arc::new(keeper)
    }

    pub(super) fn tap(&self) -> Option<&TapSetup> {
        self.tap.as_ref()
    }

    /// Returns only once a NIC has been replaced, which takes a new start.
    pub(super) async fn watch(self: Arc<Self>) {
        // All keepers wake at the same moments.
        static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
        let (mut ticks, mut logged) = (interval_at(*EPOCH, INTERVAL), None);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            self.refresh();
            if self.interface.netns.is_some() || self.needs_care() {
                let keeper = Arc::clone(&self);
                off_thread(move || keeper.tend()).await;
            }
            let State { joined, latest, .. } = *self.state();
            let is_replaced = !latest.interface.is_same_as(&joined.interface);
            if self.tap.is_none() && is_replaced && latest.interface.index.is_some() {
                return;
            }
            let trouble = self.judge();
            match &trouble {
                _ if trouble == logged => {}
                Some(trouble) => self.status.warn(&trouble.cause),
                None => self.status.info(format_args!("the interface {} is up", self.interface)),
            }
            logged = trouble;
        }
    }

    /// It never waits.
    pub(super) fn trouble(&self) -> Option<Trouble> {
        self.refresh();
        self.judge()
    }

    fn judge(&self) -> Option<Trouble> {
        let (state, name) = (self.state().clone(), &self.interface);
        let View { interface, bridge } = state.latest;
        let (condition, cause) = if state.has_moved {
            let advice = "It works until the next restart: give its new name, or netns=";
            let news = "has been renamed, or moved to another namespace";
            (Condition::LinkMoved, format!("the TAP {name} {news}. {advice}"))
        } else if let Some(failure) = state.failure {
            (Condition::LinkGone, failure)
        } else if !self.is_joined(&state) {
            let hint =
                name.netns.as_ref().map_or("; if it is in another namespace, give netns=", |_| "");
            (Condition::LinkGone, format!("the interface {name} is missing{hint}"))
        } else if state.is_stand_in {
            let advice = "remove this uplink, and add it with the new name or with netns=";
            let news = "was renamed or moved to another namespace, and this is a new one";
            (Condition::LinkMoved, format!("the TAP {name} {news}: {advice}"))
        } else if bridge.is_some_and(|bridge| bridge.link == Link::Missing) {
            (Condition::LinkGone, format!("the bridge of {name} is missing"))
        } else if interface.link == Link::Down {
            (Condition::LinkDown, format!("the interface {name} is down"))
        } else if bridge.is_some_and(|bridge| bridge.link == Link::Down) {
            (Condition::LinkDown, format!("the bridge of {name} is down"))
        } else if interface.link == Link::NoCarrier && self.tap.is_none() {
            (Condition::LinkDown, format!("the interface {name} has no carrier"))
        } else {
            return None;
        };
        Some(Trouble::new(condition, cause))
    }

    fn is_joined(&self, state: &State) -> bool {
        self.status.connected.load(Relaxed)
            && state.latest.interface.index.is_some()
            && state.latest.interface.is_same_as(&state.joined.interface)
    }

    fn needs_care(&self) -> bool {
        let state = self.state();
        let is_in_order = match state.latest.interface.index {
            Some(_) => self.is_joined(&state) && !state.has_moved && !has_new_bridge(&state),
            None => state.joined.interface.index.is_none() && state.failure.is_none(),
        };
        self.tap.is_some() && !is_in_order
    }

    /// Takes a new look, if that cannot block.
    fn refresh(&self) {
        if self.interface.netns.is_none()
            && let Ok(view) = self.look()
        {
            self.state().latest = view;
        }
    }

    fn look(&self) -> io::Result<View> {
        let bridge = self.tap.as_ref().and_then(|tap| tap.bridge.as_ref());
        let bridge = bridge.map(|name| Sighting::at(&self.interface.sibling(name))).transpose()?;
        Ok(View { interface: Sighting::at(&self.interface)?, bridge })
    }

    /// It may block.
    fn tend(&self) {
        let mut state = self.state().clone();
        let name = &self.interface;
        let view = self.look().map_err(|error| format!("cannot look at {name}: {error}"));
        let outcome = view.and_then(|view| {
            state.latest = view;
            self.tap.as_ref().map_or(Ok(()), |tap| self.rejoin(tap, &mut state))
        });
        *self.state() = State { failure: outcome.err(), ..state };
    }

    fn rejoin(&self, tap: &TapSetup, state: &mut State) -> Result<(), String> {
        let (old, new) = (state.joined.interface, state.latest.interface);
        let is_joined = self.is_joined(state);
        let has_moved = !is_joined && old.namespace == new.namespace && tap.port.has_tap();
        if std::mem::replace(&mut state.has_moved, has_moved) != has_moved {
            tap.note.write(Some(if has_moved { TapNote::Moved } else { TapNote::Present }));
        }
        if !is_joined && !has_moved {
            if old.index.is_some() {
                tap.port.plug(None);
                tap.note.write(None);
                (state.joined, state.is_stand_in) = (View::default(), false);
            }
            let opened = match Tap::open(&self.interface, tap.queues, IfMissing::Fail) {
                Err(error) if error.is_missing() => return Ok(()),
                outcome => outcome.map_err(|error| error.to_string())?,
            };
            tap.note.write(opened.is_persistent.then_some(TapNote::Present));
            tap.port.plug(Some(opened));
            state.joined.interface = new;
        }
        if let Some(bridge) = tap.bridge.as_ref().filter(|_| !has_moved && has_new_bridge(state)) {
            join_bridge(&self.interface, bridge)?;
            state.joined.bridge = state.latest.bridge;
        }
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }
}

fn has_new_bridge(State { joined, latest, .. }: &State) -> bool {
    latest.bridge.is_some_and(|new| {
        new.index.is_some() && joined.bridge.is_none_or(|old| !old.is_same_as(&new))
    })
}
