//! Carries frames from one poller to another, in order and without a lock.
//!
//! A sender fills a parcel for a batch and ships it through a single-producer ring. The receiver
//! returns the empty parcel through a second one.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};

use gangway_packet::Offload;
use gangway_reassembly::{FrameSource, Spool};
use gangway_switch::Station;
use rtrb::{Consumer, Producer, RingBuffer};
use rustix::event::{EventfdFlags, eventfd};

/// The parcels of a mailbox, besides the one that is being filled.
const PARCELS: usize = 3;
const MAX_FRAMES: usize = 1024;
/// Whoever fills a parcel this far waits until it has left. The rest of it is for other senders.
const CROWDED_FRAMES: usize = 128;
const CROWDED_BYTES: usize = 128 << 10;

#[derive(Clone, Copy)]
pub(crate) enum Note {
    /// For one of the port's queues on the receiving poller.
    Frame { from: usize, port: usize, queue: usize, offload: Offload },
    /// Comes with no frame.
    Learned { port: usize, station: Station },
}

pub(crate) type Parcel = Spool<Note>;

/// Wakes a forwarder that is parked.
struct Bell {
    /// The watch on it is edge-triggered, so its count is never read.
    file: Arc<File>,
    listening: AtomicBool,
}

struct Outlet {
    open: Parcel,
    shipped: u64,
    full: Producer<Parcel>,
    empty: Consumer<Parcel>,
    bell: Arc<Bell>,
}

struct Inlet {
    full: Consumer<Parcel>,
    empty: Producer<Parcel>,
}

/// Names a parcel that a sender waits for.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    forwarder: usize,
    parcel: u64,
}

/// One forwarder's ends of its mailboxes to and from all the others.
pub(crate) struct Mailboxes {
    /// By forwarder, with a gap for this one.
    outlets: Vec<Option<Outlet>>,
    inlets: Vec<Inlet>,
    /// The inlet to look at first.
    next_inlet: usize,
    bell: Arc<Bell>,
    /// The port whose batch is under way, and who pays for what is sent now.
    pub(crate) sender: usize,
    /// Set when a parcel is crowded. The sender takes it.
    pub(crate) crowded: Option<Ticket>,
}

impl Mailboxes {
    /// Joins `count` forwarders, each to each.
    pub(crate) fn mesh(count: usize) -> io::Result<Vec<Self>> {
        let unjoined = |_| {
            let file = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let bell = Arc::new(Bell { file: Arc::new(file.into()), listening: false.into() });
            Ok(Self {
                outlets: Vec::new(),
                inlets: Vec::new(),
                next_inlet: 0,
                bell,
                sender: 0,
                crowded: None,
            })
        };
        let mut mesh = (0..count).map(unjoined).collect::<io::Result<Vec<_>>>()?;
        for from in 0..count {
            for to in 0..count {
                let outlet = (from != to).then(|| mesh[to].open_mailbox());
                mesh[from].outlets.push(outlet);
            }
        }
        Ok(mesh)
    }

    fn open_mailbox(&mut self) -> Outlet {
        let (ship, arrivals) = RingBuffer::new(PARCELS);
        let (mut give_back, returns) = RingBuffer::new(PARCELS);
        while give_back.push(Parcel::new(MAX_FRAMES)).is_ok() {}
        self.inlets.push(Inlet { full: arrivals, empty: give_back });
        let (open, bell) = (Parcel::new(MAX_FRAMES), Arc::clone(&self.bell));
        Outlet { open, shipped: 0, full: ship, empty: returns, bell }
    }

    /// Becomes readable when a parcel arrives while the forwarder is parked.
    pub(crate) fn bell(&self) -> Arc<File> {
        Arc::clone(&self.bell.file)
    }

    /// Returns whether there was room.
    pub(crate) fn send<F: FrameSource + ?Sized>(
        &mut self,
        forwarder: usize,
        note: Note,
        frame: &F,
    ) -> bool {
        let Some(Outlet { open, shipped, .. }) = &mut self.outlets[forwarder] else { return false };
        let sent = open.push(note, frame).is_some();
        if open.len() >= CROWDED_FRAMES || open.end() >= CROWDED_BYTES {
            self.crowded = Some(Ticket { forwarder, parcel: *shipped });
        }
        sent
    }

    /// A note that finds no room is made good when the address is next renewed.
    pub(crate) fn tell_all(&mut self, note: Note) {
        (0..self.outlets.len()).for_each(|forwarder| _ = self.send(forwarder, note, &[][..]));
    }

    pub(crate) fn has_left(&self, ticket: Ticket) -> bool {
        self.outlets[ticket.forwarder].as_ref().is_none_or(|outlet| outlet.shipped > ticket.parcel)
    }

    /// Ships what it can, and returns whether anything is left.
    #[inline]
    pub(crate) fn ship(&mut self) -> bool {
        let filled = self.outlets.iter_mut().flatten().filter(|outlet| !outlet.open.is_empty());
        filled.fold(false, |left, outlet| !outlet.ship() | left)
    }

    /// The most parcels that can have arrived.
    pub(crate) fn capacity(&self) -> usize {
        PARCELS * self.inlets.len()
    }

    /// A parcel, with its inlet. The inlets take turns.
    #[inline]
    pub(crate) fn collect(&mut self) -> Option<(usize, Parcel)> {
        (0..self.inlets.len()).find_map(|_| {
            let inlet = self.next_inlet;
            self.next_inlet = (inlet + 1) % self.inlets.len();
            Some((inlet, self.inlets[inlet].full.pop().ok()?))
        })
    }

    pub(crate) fn give_back(&mut self, inlet: usize, parcel: Parcel) {
        assert!(self.inlets[inlet].empty.push(parcel).is_ok(), "a ring has room for all parcels");
    }

    /// Asks for the bell, and returns whether it is safe to wait for that.
    pub(crate) fn park(&self) -> bool {
        self.bell.listening.store(true, Relaxed);
        // Either a sender sees that we listen, or we see its parcel.
        fence(SeqCst);
        self.inlets.iter().all(|inlet| inlet.full.is_empty())
    }

    pub(crate) fn unpark(&self) {
        self.bell.listening.store(false, Relaxed);
    }
}

impl Outlet {
    fn ship(&mut self) -> bool {
        let Ok(spare) = self.empty.pop() else { return false };
        let parcel = std::mem::replace(&mut self.open, spare);
        assert!(self.full.push(parcel).is_ok(), "a ring has room for all parcels");
        self.shipped += 1;
        fence(SeqCst);
        if self.bell.listening.load(Relaxed) && self.bell.listening.swap(false, Relaxed) {
            // The count cannot overflow in any daemon's lifetime.
            let _ = (&*self.bell.file).write(&1u64.to_ne_bytes());
        }
        true
    }
}
