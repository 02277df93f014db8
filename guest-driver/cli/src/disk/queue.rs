//! Serves the ublk queue: takes all requests that have come, and hands those of a kind to the engine at once.

use std::sync::{Mutex, MutexGuard};

use gangway_sealed::{BLOCK_LEN, Block, Disk, Error, MAX_BATCH, Mark};
use libublk::helpers::IoBuf;
use libublk::io::{BufDescList, UblkDev, UblkIOCtx, UblkQueue};
use libublk::{BufDesc, UblkError, UblkIORes, sys};

use super::log::log;
use super::name::Name;

pub const DEPTH: u16 = 32;
pub const MAX_REQUEST_LEN: usize = MAX_BATCH / DEPTH as usize * BLOCK_LEN;
const SECTORS_A_BLOCK: u64 = BLOCK_LEN as u64 / 512;

/// What `status` shows of a queue.
#[derive(Clone, Default)]
pub struct Health {
    pub sequence: u64,
    pub failed_checks: u64,
    pub is_waiting: bool,
    pub stopped: Option<String>,
}

pub fn lock<T: ?Sized>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().expect("a panic ends the server")
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Read,
    Write,
    Discard,
    Flush(Mark),
    Unknown,
}

#[derive(Clone, Copy)]
struct Request {
    kind: Kind,
    first: u64,
    blocks: usize,
}

pub struct Queue<'a> {
    ublk: UblkQueue<'a>,
    name: &'a Name,
    disk: &'a mut Disk,
    health: &'a Mutex<Health>,
    /// Both are by tag.
    requests: Vec<Option<Request>>,
    buffers: Vec<IoBuf<u8>>,
}

impl<'a> Queue<'a> {
    /// Returns when the device has been stopped.
    pub fn serve(
        device: &'a UblkDev,
        name: &'a Name,
        disk: &'a mut Disk,
        health: &'a Mutex<Health>,
    ) -> Result<(), UblkError> {
        let buffers = device.alloc_queue_io_bufs();
        let ublk = UblkQueue::new(0, device)?
            .submit_fetch_commands_unified(BufDescList::Slices(Some(&buffers)))?;
        let mut queue =
            Self { ublk, name, disk, health, requests: vec![None; DEPTH.into()], buffers };
        loop {
            match queue.take_requests() {
                Err(UblkError::QueueIsDown) => return Ok(()),
                Err(UblkError::IOError(error))
                    if error.kind() == std::io::ErrorKind::Interrupted => {}
                other => other?,
            }
            queue.serve_requests()?;
        }
    }

    fn is_waiting(&self) -> bool {
        self.requests.iter().any(Option::is_some)
    }

    fn take_requests(&mut self) -> Result<(), UblkError> {
        let wanted = usize::from(!self.is_waiting());
        let take = |data: u64, done: &io_uring::cqueue::Entry, _: bool| {
            if done.result() != sys::UBLK_IO_RES_OK as i32 {
                return;
            }
            let tag = UblkIOCtx::user_data_to_tag(data) as u16;
            let io = self.ublk.get_iod(tag);
            let kind = match io.op_flags & 0xff {
                sys::UBLK_IO_OP_READ => Kind::Read,
                sys::UBLK_IO_OP_WRITE => Kind::Write,
                sys::UBLK_IO_OP_DISCARD | sys::UBLK_IO_OP_WRITE_ZEROES => Kind::Discard,
                sys::UBLK_IO_OP_FLUSH => Kind::Flush(self.disk.mark()),
                _ => Kind::Unknown,
            };
            let [first, blocks] =
                [io.start_sector, io.nr_sectors.into()].map(|it| it / SECTORS_A_BLOCK);
            self.requests[usize::from(tag)] =
                Some(Request { kind, first, blocks: blocks as usize });
        };
        self.ublk.flush_and_wake_io_tasks(take, wanted).map(drop)
    }

    fn tags(&self, kind: Kind) -> Vec<usize> {
        let is_wanted = |&tag: &usize| self.requests[tag].is_some_and(|it| it.kind == kind);
        (0..self.requests.len()).filter(is_wanted).collect()
    }

    fn serve_requests(&mut self) -> Result<(), UblkError> {
        // After a failure each read is tried alone below, so that a bad block fails no other request.
        let reads = self.tags(Kind::Read);
        if reads.len() > 1 && self.perform(&reads).is_ok() {
            self.complete(&reads, Ok(()))?;
        }
        for tag in 0..self.requests.len() {
            let tags = match self.requests[tag] {
                None => continue,
                Some(Request { kind: Kind::Write, .. }) => self.tags(Kind::Write),
                Some(_) => vec![tag],
            };
            // Those that wait have been tried with the first of them.
            if tags[0] == tag {
                let outcome = self.perform(&tags);
                self.complete(&tags, outcome)?;
            }
        }
        let mut health = lock(self.health);
        (health.sequence, health.is_waiting) = (self.disk.sequence(), self.is_waiting());
        Ok(())
    }

    /// Only reads and writes come several at a time.
    fn perform(&mut self, tags: &[usize]) -> Result<(), Error> {
        let mut blocks: Vec<(u64, &mut Block)> = Vec::new();
        let Request { kind, first, blocks: count } = self.requests[tags[0]].expect("it is pending");
        if let Kind::Read | Kind::Write = kind {
            for (tag, buffer) in
                self.buffers.iter_mut().enumerate().filter(|(tag, _)| tags.contains(tag))
            {
                let request = self.requests[tag].expect("it is pending");
                blocks.extend(
                    (request.first..)
                        .zip(bytemuck::cast_slice_mut(buffer.as_mut_slice()))
                        .take(request.blocks),
                );
            }
        }
        match kind {
            Kind::Read => self.disk.read(&mut blocks),
            Kind::Write => self.disk.write(&mut blocks),
            Kind::Discard => self.disk.discard(first..first + count as u64),
            Kind::Flush(mark) => self.disk.flush(mark),
            Kind::Unknown => Err(Error::OutOfRange),
        }
    }

    fn complete(&mut self, tags: &[usize], outcome: Result<(), Error>) -> Result<(), UblkError> {
        let errno = match outcome {
            Err(error) if error.is_wait() => return Ok(()),
            other => other.err().map(|error| self.report(&error)),
        };
        for &tag in tags {
            let len = match self.requests[tag].take() {
                Some(Request { kind: Kind::Read | Kind::Write, blocks, .. }) => blocks * BLOCK_LEN,
                _ => 0,
            };
            let result = UblkIORes::Result(errno.map_or(len as i32, |errno| -errno));
            self.ublk.complete_io_cmd_unified(
                tag as u16,
                BufDesc::Slice(self.buffers[tag].as_slice()),
                Ok(result),
            )?;
        }
        Ok(())
    }

    fn report(&self, error: &Error) -> i32 {
        let mut health = lock(self.health);
        if health.stopped.is_none() {
            log(self.name, error);
        }
        match error {
            Error::Tampered { .. } => health.failed_checks += 1,
            Error::Stopped(cause) => health.stopped = Some(cause.clone()),
            Error::Store(error) if error.raw_os_error() == Some(libc::ENOSPC) => {
                return libc::ENOSPC;
            }
            _ => (),
        }
        libc::EIO
    }
}
