//! Requests and answers, each a line of JSON.

use std::io::{self, BufRead, BufReader, Read, Write};

use gangway_sealed::SealedHead;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::address::Token;

const MAX_LINE_LEN: u64 = 1024;

/// A random name for one opening of a disk.
pub type Owner = [u8; 16];

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head(#[serde(with = "hex")] pub SealedHead);

/// It is about the one disk that has the client's key.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase", tag = "request")]
pub enum Request {
    Create {
        #[serde(with = "hex")]
        token: Token,
        head: Head,
    },
    Read,
    Claim {
        #[serde(with = "hex")]
        owner: Owner,
    },
    Advance {
        #[serde(with = "hex")]
        owner: Owner,
        old: Head,
        new: Head,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Answer {
    /// As it is after the request.
    Head(Head),
    Refused(Reason),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Reason {
    Unknown,
    Uninvited,
    Replaced,
}

pub fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all((serde_json::to_string(message)? + "\n").as_bytes())?;
    stream.flush()
}

/// Each side waits for the other's turn, so nothing follows the line.
pub fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE_LEN)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
