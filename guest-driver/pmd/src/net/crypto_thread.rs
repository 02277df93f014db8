//! Moves a link's work to a thread of its own. Frames reach it through private memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use rtrb::{Consumer, Producer, RingBuffer};

use super::{BATCH, Frame, Link, MAX_FRAME_LEN, check_len};
use crate::{Error, Result};

const PIPE_FRAMES: usize = 256;

/// Runs a link, usually an [`Esp`](super::Esp), on a thread that spins. The caller's thread is left
/// with one copy of each frame. An error comes back from a later call.
pub struct CryptoThread<L> {
    outbox: Inlet,
    inbox: Outlet,
    errors: Consumer<Error>,
    mtu: usize,
    stop: StopOnDrop,
    thread: JoinHandle<L>,
}

struct StopOnDrop(Arc<AtomicBool>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Release);
    }
}

impl<L: Link + Send + 'static> CryptoThread<L> {
    /// The thread may run wherever the caller may, so give the process a CPU for it.
    pub fn spawn(mut link: L) -> Result<Self> {
        let ((outbox, mut outgoing), (mut incoming, inbox)) = (pipe(), pipe());
        let (mut complaints, errors) = RingBuffer::new(1);
        let (mtu, stop) = (link.mtu(), Arc::new(AtomicBool::new(false)));
        let must_stop = Arc::clone(&stop);
        let thread = thread::Builder::new().name("crypto".into()).spawn(move || {
            let (mut frame, mut is_last) = ([0; MAX_FRAME_LEN], false);
            while !is_last {
                is_last = must_stop.load(Ordering::Acquire);
                let sent = send(
                    &mut outgoing,
                    &mut link,
                    &mut frame,
                    if is_last { PIPE_FRAMES } else { BATCH },
                );
                let outcomes = [sent, link.flush(), receive(&mut link, &mut incoming, &mut frame)];
                // One that is waiting says enough.
                outcomes
                    .into_iter()
                    .filter_map(Result::err)
                    .for_each(|error| _ = complaints.push(error));
            }
            link
        })?;
        Ok(Self { outbox, inbox, errors, mtu, stop: StopOnDrop(stop), thread })
    }

    /// Ends the thread and returns the link, as for a change of keys. Unread frames are lost.
    pub fn stop(self) -> L {
        drop(self.stop);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn send(outgoing: &mut Outlet, link: &mut impl Link, frame: &mut Frame, most: usize) -> Result<()> {
    for _ in 0..most {
        let Some(len) = link.can_send()?.then(|| outgoing.pop(frame)).flatten() else { break };
        link.send(&frame[..len])?;
    }
    Ok(())
}

fn receive(link: &mut impl Link, incoming: &mut Inlet, frame: &mut Frame) -> Result<()> {
    for _ in 0..BATCH {
        let Some(len) = (if incoming.has_room() { link.receive(frame)? } else { None }) else {
            break;
        };
        incoming.push(&frame[..len]);
    }
    Ok(())
}

impl<L> Link for CryptoThread<L> {
    fn mtu(&self) -> usize {
        self.mtu
    }

    fn can_send(&mut self) -> Result<bool> {
        Ok(self.outbox.has_room())
    }

    fn send(&mut self, frame: &[u8]) -> Result<bool> {
        check_len(frame).map(|()| self.outbox.push(frame))
    }

    fn flush(&mut self) -> Result<()> {
        self.errors.pop().map_or(Ok(()), Err)
    }

    fn receive(&mut self, frame: &mut Frame) -> Result<Option<usize>> {
        self.flush().map(|()| self.inbox.pop(frame))
    }
}

/// A frame's bytes go in before its length, so that the length finds them there.
struct Inlet(Producer<u8>, Producer<usize>);
struct Outlet(Consumer<u8>, Consumer<usize>);

/// The bytes have room for one frame more, which is being read when its length has gone.
fn pipe() -> (Inlet, Outlet) {
    let (bytes, lens) =
        (RingBuffer::new((PIPE_FRAMES + 1) * MAX_FRAME_LEN), RingBuffer::new(PIPE_FRAMES));
    (Inlet(bytes.0, lens.0), Outlet(bytes.1, lens.1))
}

impl Inlet {
    fn has_room(&self) -> bool {
        !self.1.is_full()
    }

    fn push(&mut self, frame: &[u8]) -> bool {
        self.has_room()
            && self.0.push_entire_slice(frame).is_ok()
            && self.1.push(frame.len()).is_ok()
    }
}

impl Outlet {
    fn pop(&mut self, frame: &mut Frame) -> Option<usize> {
        let len = self.1.pop().ok()?;
        self.0.pop_entire_slice(&mut frame[..len]).ok().map(|()| len)
    }
}
