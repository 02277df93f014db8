//! The keys that every vhost-user device has.

use std::path::{Path, PathBuf};

use super::spec::Fields;

/// vhost-user names a queue's notifiers with one byte.
pub const MAX_VIRTQUEUES: u16 = 256;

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
}

impl EndpointSpec {
    /// The inner error waits until unknown keys have been reported, since a misspelling explains it.
    pub(super) fn take(fields: &mut Fields) -> Result<Result<Self, &'static str>, String> {
        let socket: Option<PathBuf> = fields.take("socket")?;
        let name = fields.take("name")?;
        let mode = fields.take_with("mode", |text| match text {
            "server" => Ok(Mode::Server),
            "client" => Ok(Mode::Client),
            _ => Err("expected server or client"),
        })?;
        let stem = |socket: &Path| {
            socket.file_stem().unwrap_or(socket.as_os_str()).to_string_lossy().into_owned()
        };
        Ok(socket.ok_or("socket= is missing").map(|socket| Self {
            name: name.unwrap_or_else(|| stem(&socket)),
            socket,
            mode: mode.unwrap_or(Mode::Server),
        }))
    }
}
