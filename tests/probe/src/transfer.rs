//! The ways in which a program can hand a payload to a socket, or take one from it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use gangway_probe::payload;
use rustix::fs::{MemfdFlags, memfd_create, sendfile};
use rustix::net::{SendFlags, send};
use rustix::pipe::{SpliceFlags, splice};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Via {
    Sendmsg,
    /// With MSG_MORE on every piece but the last.
    More,
    Sendfile,
    Splice,
}

/// Sends `payload(len)` in pieces, and calls `before_last` before the last one.
pub fn send_payload(
    stream: &TcpStream,
    via: Via,
    len: usize,
    piece_len: usize,
    before_last: impl Fn() -> io::Result<()>,
) -> io::Result<()> {
    let data = payload(len);
    let mut file = File::from(memfd_create("payload", MemfdFlags::empty())?);
    file.write_all(&data)?;
    let (outlet, inlet) = io::pipe()?;
    let mut sent = 0;
    while sent < len {
        let piece = &data[sent..len.min(sent + piece_len)];
        let is_last = sent + piece.len() == len;
        if is_last {
            before_last()?;
        }
        let mut offset = sent as u64;
        sent += match via {
            Via::More if !is_last => send(stream, piece, SendFlags::MORE)?,
            Via::More | Via::Sendmsg => send(stream, piece, SendFlags::empty())?,
            Via::Sendfile => sendfile(stream, &file, Some(&mut offset), piece.len())?,
            Via::Splice => {
                let flags = SpliceFlags::empty();
                let filled = splice(&file, Some(&mut offset), &inlet, None, piece.len(), flags)?;
                let mut left = filled;
                while left > 0 {
                    left -= splice(&outlet, None, stream, None, left, flags)?;
                }
                filled
            }
        };
    }
    Ok(())
}

/// Reads a socket by way of a pipe.
pub struct Spliced<'a>(pub &'a TcpStream);

impl Read for Spliced<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut outlet, inlet) = io::pipe()?;
        let count = splice(self.0, None, inlet, None, buffer.len(), SpliceFlags::empty())?;
        outlet.read_exact(&mut buffer[..count])?;
        Ok(count)
    }
}
