//! Reads one VMM's messages until it leaves.

use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::cmsg_space;
use rustix::io::{Errno, fcntl_dupfd_cloexec};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use vhost::vhost_user::message::{FrontendReq, MAX_ATTACHED_FD_ENTRIES, VhostUserHeaderFlag};
use vhost::vhost_user::{BackendReqHandler, Error, Result, VhostUserBackendReqHandlerMut};

use crate::handler::Handler;
use crate::state::Session;
use crate::version::VERSION;
use crate::{Condition, Device, DeviceStatus, Trouble};

/// Serves `device` on a blocking `stream`, until the VMM leaves or breaks the protocol. By the
/// time this returns, the device's I/O has ended and the VMM's memory is unmapped.
pub fn serve(stream: &UnixStream, device: &mut dyn Device) {
    let status = Arc::clone(device.status());
    status.connected.store(true, Relaxed);
    status.info("connected");
    let handler =
        Arc::new(Mutex::new(Handler { session: Session::new(device), is_counting_queues: false }));
    let Err(ending) = converse(stream, &handler, &status);
    // Before the session ends, since that closes its files.
    let trouble = explain(ending, stream);
    drop(handler);
    match trouble {
        Some(Trouble { condition, cause }) => {
            status.report(None, Trouble::new(condition, format_args!("dropping the VMM: {cause}")));
        }
        None => status.info("disconnected"),
    }
    status.connected.store(false, Relaxed);
}

/// `None` if the VMM has just left.
fn explain(ending: Error, stream: &UnixStream) -> Option<Trouble> {
    // With no room for a message's files, the message merely looks wrong.
    let lacks_files = || {
        let copies: rustix::io::Result<Vec<_>> =
            (0..MAX_ATTACHED_FD_ENTRIES).map(|_| fcntl_dupfd_cloexec(stream, 0)).collect();
        matches!(copies, Err(Errno::MFILE | Errno::NFILE))
    };
    Some(match ending {
        Error::Disconnected | Error::SocketBroken(_) => return None,
        _ if lacks_files() => Trouble::out_of_files(),
        Error::ReqHandlerError(refusal) => Trouble::new(Condition::VmmRefused, refusal),
        error => Trouble::new(Condition::VmmRefused, format_args!("vhost-user: {error}")),
    })
}

fn converse(
    stream: &UnixStream,
    handler: &Arc<Mutex<Handler<'_>>>,
    status: &DeviceStatus,
) -> Result<std::convert::Infallible> {
    let mut library = BackendReqHandler::from_stream(
        stream.try_clone().map_err(Error::SocketError)?,
        Arc::clone(handler),
    );
    let lock = || handler.lock().expect("only this thread locks it");
    loop {
        match peek(stream)? {
            // QEMU sends this before SET_FEATURES, and the library would refuse it.
            Some((FrontendReq::SET_VRING_ENABLE, _)) => {
                answer(stream, &mut lock(), |handler, words| match words {
                    [index, enable @ (0 | 1)] => handler.set_vring_enable(index, enable == 1),
                    _ => Err(Error::InvalidParam),
                })?;
            }
            // The library does not know this one.
            Some((FrontendReq::SEND_RARP, _)) if lock().session.device.can_announce() => {
                answer(stream, &mut lock(), |handler, words| {
                    let [[a, b, c, d], [e, f, ..]] = words.map(u32::to_ne_bytes);
                    handler.session.device.announce([a, b, c, d, e, f]);
                    Ok(())
                })?;
            }
            // The library checks the channel, but cannot send a configuration notice on it.
            Some((FrontendReq::SET_BACKEND_REQ_FD, channel)) => {
                library.handle_request()?;
                status.config_notice.set_channel(channel);
            }
            _ => library.handle_request()?,
        }
    }
}

/// Waits for the next message, and returns its type and, for a channel, a copy of that. Failures are
/// left for the library to find, but for a lack of room for the message's files: it would skip a part
/// of that message, and wait for more.
fn peek(stream: &UnixStream) -> Result<Option<(FrontendReq, Option<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(MAX_ATTACHED_FD_ENTRIES))];
    let (mut request, mut control) = ([0; 4], RecvAncillaryBuffer::new(&mut space));
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    let look = || recvmsg(stream, &mut [IoSliceMut::new(&mut request)], &mut control, flags);
    let Ok(seen) = rustix::io::retry_on_intr(look) else { return Ok(None) };
    if seen.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Error::IncorrectFds);
    }
    let kind = FrontendReq::try_from(u32::from_ne_bytes(request)).ok();
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let channel = file.filter(|_| kind == Some(FrontendReq::SET_BACKEND_REQ_FD));
    Ok(kind.filter(|_| seen.bytes == request.len()).map(|kind| (kind, channel)))
}

/// Reads a message of two words, has `obey` act on it, and acknowledges it.
fn answer(
    mut stream: &UnixStream,
    handler: &mut Handler<'_>,
    obey: impl FnOnce(&mut Handler<'_>, [u32; 2]) -> Result<()>,
) -> Result<()> {
    let [request, flags, size] = read_words(stream)?;
    let need_reply = VhostUserHeaderFlag::NEED_REPLY.bits();
    if flags & !need_reply != VERSION || size != 8 {
        return Err(Error::InvalidMessage);
    }
    let outcome = obey(handler, read_words(stream)?);
    if flags & need_reply != 0 && handler.session.acks_replies() {
        let header =
            [request, VERSION | VhostUserHeaderFlag::REPLY.bits(), 8].map(u32::to_ne_bytes);
        let reply = [header.as_flattened(), &u64::from(outcome.is_err()).to_ne_bytes()].concat();
        stream.write_all(&reply).map_err(Error::SocketBroken)?;
    }
    outcome
}

fn read_words<const N: usize>(mut stream: &UnixStream) -> Result<[u32; N]> {
    let mut words = [[0; 4]; N];
    stream.read_exact(words.as_flattened_mut()).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::PartialMessage,
        _ => Error::SocketBroken(error),
    })?;
    Ok(words.map(u32::from_ne_bytes))
}
