//! `HOST:PORT/PIN/TOKEN`: all that a tenant needs in order to give a witness a new disk.

use std::str::FromStr;

use hex::FromHex;
use serde::{Deserialize, Serialize};

pub const DEFAULT_PORT: u16 = 7461;

/// The SHA-256 of a public key.
pub type Pin = [u8; 32];
/// Lets a client add records. It gives no access to those of others.
pub type Token = [u8; 16];

#[derive(Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    /// `HOST:PORT`
    pub place: String,
    pub(crate) pin: Pin,
    pub(crate) token: Token,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let [place, pin, token] = text.trim().split('/').collect::<Vec<_>>().try_into().ok()?;
            place.rsplit_once(':')?.1.parse::<u16>().ok()?;
            let (pin, token) = (Pin::from_hex(pin).ok()?, Token::from_hex(token).ok()?);
            Some(Self { place: place.into(), pin, token })
        };
        parse().ok_or(
            "a witness's address is HOST:PORT/PIN/TOKEN, as `gangway-witness init` prints it",
        )
    }
}

impl TryFrom<String> for Address {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(Address { place, pin, token }: Address) -> Self {
        format!("{place}/{}/{}", hex::encode(pin), hex::encode(token))
    }
}
