use std::convert::Infallible;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::address::{Address, Token};
use crate::messages::{self, Answer};
use crate::random::random;
use crate::records::Records;
use crate::tls::{self, Credential, Timed};

const SECRETS: &str = "secrets.json";
const RECORDS: &str = "disks.redb";
const VERSION: u32 = 1;
const MAX_CONNECTIONS: usize = 1000;
/// For a request from a client with no record, and from one with.
const PATIENCE: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];

#[derive(Serialize, Deserialize)]
struct Secrets {
    version: u32,
    key: Credential,
    #[serde(with = "hex")]
    token: Token,
}

impl Secrets {
    fn read(directory: &Path) -> anyhow::Result<Self> {
        let path = directory.join(SECRETS);
        let bytes = fs::read(&path)
            .with_context(|| format!("cannot read {path:?}, which `gangway-witness init` makes"))?;
        let secrets: Self = serde_json::from_slice(&bytes).with_context(|| format!("{path:?}"))?;
        ensure!(secrets.version == VERSION, "{path:?} takes a newer gangway-witness");
        Ok(secrets)
    }
}

/// Makes a witness's key unless it has one, and returns its address for clients that reach it at `place`.
pub fn init(directory: &Path, place: String) -> anyhow::Result<Address> {
    let create = || {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let file = NamedTempFile::new_in(directory)?;
        let secrets = Secrets { version: VERSION, key: Credential::random(), token: random() };
        serde_json::to_writer(&file, &secrets)?;
        file.as_file().sync_all()?;
        file.persist_noclobber(directory.join(SECRETS))?;
        File::open(directory)?.sync_all()
    };
    if !directory.join(SECRETS).exists() {
        create().with_context(|| format!("cannot write to {directory:?}"))?;
    }
    let Secrets { key, token, .. } = Secrets::read(directory)?;
    Ok(Address { place, pin: key.pin()?, token })
}

pub struct Server {
    config: Arc<ServerConfig>,
    records: Records,
}

impl Server {
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        let (Secrets { key, token, .. }, path) =
            (Secrets::read(directory)?, directory.join(RECORDS));
        let records =
            Records::open(&path, token).with_context(|| format!("cannot open {path:?}"))?;
        File::open(directory)?.sync_all()?;
        Ok(Self { config: key.server_config()?.into(), records })
    }

    pub fn run(self, listener: &TcpListener) -> ! {
        let server = Arc::new(self);
        loop {
            match listener.accept() {
                Ok((stream, _)) if Arc::strong_count(&server) <= MAX_CONNECTIONS => {
                    let server = server.clone();
                    // A client that is turned away, or whose connection ends, tries again.
                    _ = std::thread::Builder::new().spawn(move || server.converse(stream));
                }
                Ok(_) => (),
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }

    fn converse(&self, stream: TcpStream) -> io::Result<Infallible> {
        let tls = ServerConnection::new(self.config.clone()).map_err(io::Error::other)?;
        let (mut stream, mut has_record) = (StreamOwned::new(tls, Timed::new(stream)?), false);
        loop {
            stream.sock.allow(PATIENCE[usize::from(has_record)])?;
            let request = messages::receive(&mut stream)?;
            let key = stream.conn.peer_certificates().and_then(<[_]>::first);
            let client = tls::pin(key.ok_or(io::ErrorKind::PermissionDenied)?);
            let answer = self.records.serve(client, &request).unwrap_or_else(|error| {
                // Only opening the database again can tell what it holds now.
                eprintln!("gangway-witness: the database failed: {error:#}");
                std::process::exit(1)
            });
            has_record = matches!(answer, Answer::Head(_));
            messages::send(&mut stream, &answer)?;
        }
    }
}
