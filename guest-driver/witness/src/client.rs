use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use gangway_sealed::{Refusal, SealedHead, Witness};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::address::Address;
use crate::messages::{self, Answer, Head, Owner, Reason, Request};
use crate::random::random;
use crate::tls::{Credential, Timed};

/// For a connection, and for an answer.
const PATIENCE: Duration = Duration::from_secs(5);

type Connection = StreamOwned<ClientConnection, Timed>;

pub struct Client {
    address: Address,
    /// Looked up once, since a resolver may need the disk that waits for this client.
    places: Vec<SocketAddr>,
    config: Arc<ClientConfig>,
    connection: Option<Connection>,
    owner: Owner,
}

impl Client {
    pub fn new(address: &Address, credential: &Credential) -> anyhow::Result<Self> {
        let places = address.place.to_socket_addrs();
        Ok(Self {
            address: address.clone(),
            places: places
                .with_context(|| format!("cannot look up the witness {:?}", address.place))?
                .collect(),
            config: credential
                .client_config(address.pin)
                .context("the credential is damaged")?
                .into(),
            connection: None,
            owner: random(),
        })
    }

    fn connect(&self) -> io::Result<Connection> {
        let mut failure = io::ErrorKind::AddrNotAvailable.into();
        for place in &self.places {
            match TcpStream::connect_timeout(place, PATIENCE) {
                Ok(stream) => {
                    let tls = ClientConnection::new(self.config.clone(), place.ip().into());
                    return Ok(StreamOwned::new(
                        tls.map_err(io::Error::other)?,
                        Timed::new(stream)?,
                    ));
                }
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }

    /// A connection that fails is dropped, so a late answer is never taken for another request's.
    fn exchange(&mut self, request: &Request) -> io::Result<Answer> {
        let mut connection = self.connection.take().map_or_else(|| self.connect(), Ok)?;
        connection.sock.allow(PATIENCE)?;
        messages::send(&mut connection, request)?;
        let answer = messages::receive(&mut connection)?;
        self.connection = Some(connection);
        Ok(answer)
    }

    fn ask(&mut self, request: &Request) -> Result<SealedHead, Refusal> {
        match self.exchange(request) {
            Ok(Answer::Head(head)) => Ok(head.0),
            Ok(Answer::Refused(Reason::Unknown)) => Err(Refusal::Unknown),
            Ok(Answer::Refused(Reason::Uninvited)) => Err(Refusal::Uninvited),
            Ok(Answer::Refused(Reason::Replaced)) => Err(Refusal::Replaced),
            Err(error) => Err(Refusal::Unreachable(format!("{}: {error}", self.address.place))),
        }
    }
}

impl Witness for Client {
    fn create(&mut self, head: &SealedHead) -> Result<(), Refusal> {
        self.ask(&Request::Create { token: self.address.token, head: Head(*head) }).map(drop)
    }

    fn read(&mut self) -> Result<SealedHead, Refusal> {
        self.ask(&Request::Read)
    }

    fn claim(&mut self) -> Result<SealedHead, Refusal> {
        self.owner = random();
        self.ask(&Request::Claim { owner: self.owner })
    }

    fn advance(&mut self, old: &SealedHead, new: &SealedHead) -> Result<(), Refusal> {
        let request = Request::Advance { owner: self.owner, old: Head(*old), new: Head(*new) };
        // The witness closes idle connections, which is no outage.
        if self.connection.is_some() && self.ask(&request).is_ok() {
            return Ok(());
        }
        self.ask(&request).map(drop)
    }
}
