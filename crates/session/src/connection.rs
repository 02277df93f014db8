//! Reads one VMM's messages until it leaves.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustix::net::{RecvFlags, recv};
use vhost::vhost_user::message::{FrontendReq, VhostUserHeaderFlag};
use vhost::vhost_user::{BackendReqHandler, Error, Result, VhostUserBackendReqHandlerMut};

use crate::Device;
use crate::handler::Handler;
use crate::state::Session;

const VERSION: u32 = 1;

/// Serves `device` on a blocking `stream`, until the VMM leaves or breaks the protocol. By the
/// time this returns, the device's I/O has ended and the VMM's memory is unmapped.
pub fn serve(stream: &UnixStream, device: &mut dyn Device) {
    let status = Arc::clone(device.status());
    status.connected.store(true, Relaxed);
    status.info("connected");
    let Err(ending) = converse(stream, device);
    match ending {
        Error::Disconnected | Error::SocketBroken(_) => status.info("disconnected"),
        Error::ReqHandlerError(refusal) => status.warn(format_args!("dropping the VMM: {refusal}")),
        error => status.warn(format_args!("dropping the VMM: vhost-user: {error}")),
    }
    status.connected.store(false, Relaxed);
}

fn converse(stream: &UnixStream, device: &mut dyn Device) -> Result<std::convert::Infallible> {
    let handler =
        Arc::new(Mutex::new(Handler { session: Session::new(device), backend_channel: None }));
    let mut library = BackendReqHandler::from_stream(
        stream.try_clone().map_err(Error::SocketError)?,
        Arc::clone(&handler),
    );
    loop {
        // QEMU sends SET_VRING_ENABLE before SET_FEATURES, and the library would refuse it.
        if peek_request(stream) == Some(FrontendReq::SET_VRING_ENABLE.into()) {
            answer_enable(stream, &mut handler.lock().expect("only this thread locks it"))?;
        } else {
            library.handle_request()?;
        }
    }
}

/// Waits for the next message and returns its type. Failures are left for the library to find.
fn peek_request(stream: &UnixStream) -> Option<u32> {
    let mut request = [0; 4];
    let (len, _) =
        rustix::io::retry_on_intr(|| recv(stream, &mut request, RecvFlags::PEEK)).ok()?;
    (len == request.len()).then(|| u32::from_ne_bytes(request))
}

fn answer_enable(mut stream: &UnixStream, handler: &mut Handler<'_>) -> Result<()> {
    let [request, flags, size] = read_words(stream)?;
    let need_reply = VhostUserHeaderFlag::NEED_REPLY.bits();
    if flags & !need_reply != VERSION || size != 8 {
        return Err(Error::InvalidMessage);
    }
    let outcome = match read_words(stream)? {
        [index, enable @ (0 | 1)] => handler.set_vring_enable(index, enable == 1),
        _ => Err(Error::InvalidParam),
    };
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
