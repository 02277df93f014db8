//! The keys that every vhost-user device has.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::fields::Fields;
use super::values::{duration_in, on_off, socket_path};

/// vhost-user names a queue's notifiers with one byte.
pub const MAX_VIRTQUEUES: u16 = 256;
const DEFAULT_INTERRUPT_DELAY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Server,
    Client,
}

#[derive(Clone)]
pub struct EndpointSpec {
    pub socket: PathBuf,
    pub name: String,
    pub mode: Mode,
    /// By name or number. Names are looked up at each start, since accounts come and go.
    pub(super) owner: Option<String>,
    pub(super) group: Option<String>,
    pub(super) permissions: Option<u32>,
    pub is_incoming: bool,
    pub interrupt_delay: Duration,
}

impl EndpointSpec {
    /// The inner error waits until unknown keys have been reported, since a misspelling explains it.
    pub(super) fn take(fields: &mut Fields) -> Result<Result<Self, &'static str>, String> {
        let socket: Option<PathBuf> = fields.take_with("socket", socket_path)?;
        let name = fields.take("name")?;
        let mode = fields.take_with("mode", |text| match text {
            "server" => Ok(Mode::Server),
            "client" => Ok(Mode::Client),
            _ => Err("expected server or client"),
        })?;
        let (owner, group) = (fields.take("socket-owner")?, fields.take("socket-group")?);
        let permissions = fields.take_with("socket-mode", |text| {
            let bits = u32::from_str_radix(text, 8).ok().filter(|&bits| bits <= 0o777);
            bits.ok_or("expected octal permissions like 0660")
        })?;
        let has_access = owner.is_some() || group.is_some() || permissions.is_some();
        if mode == Some(Mode::Client) && has_access {
            return Err("with mode=client, the socket's owner and mode are the VMM's to set".into());
        }
        let is_incoming = fields.take_with("incoming", on_off)?.unwrap_or(false);
        let interrupt_delay = fields
            .take_with("interrupt-delay", duration_in(Duration::ZERO..=Duration::from_secs(1)))?
            .unwrap_or(DEFAULT_INTERRUPT_DELAY);
        let stem = |socket: &Path| {
            socket.file_stem().unwrap_or(socket.as_os_str()).to_string_lossy().into_owned()
        };
        Ok(socket.ok_or("socket= is missing").map(|socket| Self {
            name: name.unwrap_or_else(|| stem(&socket)),
            socket,
            mode: mode.unwrap_or(Mode::Server),
            owner,
            group,
            permissions,
            is_incoming,
            interrupt_delay,
        }))
    }
}
