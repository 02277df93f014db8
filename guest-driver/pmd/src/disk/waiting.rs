//! Whole reads and writes, for a caller that can wait.

use super::{Disk, Request};
use crate::transport::wait;
use crate::{Error, Result};

impl Disk {
    /// Fills `data`, which may be of any number of sectors. This and the next two spin until they are
    /// done, and cannot be used while a request from [`start`](Self::start) is unfinished.
    pub fn read(&mut self, offset: u64, data: &mut [u8]) -> Result<()> {
        let requests = self
            .pieces(offset, data.len())?
            .map(|(offset, piece)| Request::Read { offset, len: piece.len() });
        self.run(requests, |at, piece| data[at..][..piece.len()].copy_from_slice(piece))
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<()> {
        let requests = self
            .pieces(offset, data.len())?
            .map(|(offset, piece)| Request::Write { offset, data: &data[piece] });
        self.run(requests, |_, _| ())
    }

    /// Makes the writes that have finished durable.
    pub fn flush(&mut self) -> Result<()> {
        self.run([Request::Flush].into_iter(), |_, _| ())
    }

    /// Each with its place on the disk and in the caller's buffer.
    fn pieces(
        &self,
        offset: u64,
        len: usize,
    ) -> Result<impl Iterator<Item = (u64, std::ops::Range<usize>)> + use<>> {
        self.check_range(offset, len)?;
        let piece = move |at: usize| (offset + at as u64, at..len.min(at + Self::MAX_REQUEST_LEN));
        Ok((0..len).step_by(Self::MAX_REQUEST_LEN).map(piece))
    }

    /// After a request has failed, it starts no more, and waits for the others.
    fn run<'a>(
        &mut self,
        requests: impl Iterator<Item = Request<'a>>,
        mut take: impl FnMut(usize, &[u8]),
    ) -> Result<()> {
        if self.in_flight() > 0 {
            return Err(Error::Invalid("earlier requests must be finished first"));
        }
        let mut requests = requests.zip((0..).step_by(Self::MAX_REQUEST_LEN)).peekable();
        let mut outcome = Ok(());
        loop {
            while let (Ok(()), Some(&(request, at))) = (&outcome, requests.peek())
                && self.start(request, at)?
            {
                requests.next();
            }
            if self.in_flight() == 0 {
                return outcome;
            }
            let done = wait(|| {
                Ok(self
                    .finish()?
                    .map(|done| done.outcome.map(|data| take(done.tag as usize, data))))
            })?;
            outcome = outcome.and(done);
        }
    }
}
