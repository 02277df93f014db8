//! A real TLS handshake, by rustls.

use std::io::Read;
use std::net::TcpStream;
use std::sync::Arc;

use anyhow::Result;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::{self, cipher_suite};
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
    Side, StreamOwned,
};

const SERVER_NAME: &str = "probe.test";
/// What comes before the 32 bytes of an Ed25519 key in PKCS #8.
const KEY_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Its `Debug` form is its name on the command line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum Suite {
    Tls12Aes128,
    Tls12Aes256,
    Tls12Chacha,
    Tls13Aes128,
    Tls13Aes256,
    Tls13Chacha,
}

impl Suite {
    fn provider(self) -> Arc<CryptoProvider> {
        let suite = match self {
            Self::Tls12Aes128 => cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
            Self::Tls12Aes256 => cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
            Self::Tls12Chacha => cipher_suite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
            Self::Tls13Aes128 => cipher_suite::TLS13_AES_128_GCM_SHA256,
            Self::Tls13Aes256 => cipher_suite::TLS13_AES_256_GCM_SHA384,
            Self::Tls13Chacha => cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        };
        #[allow(deprecated, reason = "the tests need no post-quantum key exchange")]
        Arc::new(CryptoProvider { cipher_suites: vec![suite], ..ring::default_provider() })
    }
}

pub type TlsStream = StreamOwned<ServerConnection, TcpStream>;

/// The host's end, where rustls does the encryption.
pub fn accept(stream: TcpStream, suite: Suite) -> Result<TlsStream> {
    match handshake(&stream, Side::Server, suite)? {
        Connection::Server(connection) => Ok(StreamOwned::new(connection, stream)),
        Connection::Client(_) => unreachable!(),
    }
}

/// Reads nothing beyond the handshake, so that the kernel can take the connection over.
pub fn handshake(mut stream: &TcpStream, side: Side, suite: Suite) -> Result<Connection> {
    let mut connection = unconnected(side, suite)?;
    loop {
        while connection.wants_write() {
            connection.write_tls(&mut stream)?;
        }
        if !connection.is_handshaking() {
            return Ok(connection);
        }
        let mut record = vec![0; 5];
        stream.read_exact(&mut record)?;
        record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
        stream.read_exact(&mut record[5..])?;
        connection.read_tls(&mut record.as_slice())?;
        connection.process_new_packets()?;
    }
}

fn unconnected(side: Side, suite: Suite) -> Result<Connection> {
    // A fixed key lets each end make the same certificate by itself.
    let key = PrivatePkcs8KeyDer::from([KEY_PREFIX, &[1; 32]].concat());
    let certificate = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?
        .self_signed(&rcgen::KeyPair::try_from(&key)?)?;
    Ok(match side {
        Side::Client => {
            let mut roots = RootCertStore::empty();
            roots.add(certificate.into())?;
            let mut config = ClientConfig::builder_with_provider(suite.provider())
                .with_safe_default_protocol_versions()?
                .with_root_certificates(roots)
                .with_no_client_auth();
            config.enable_secret_extraction = true;
            ClientConnection::new(Arc::new(config), SERVER_NAME.try_into()?)?.into()
        }
        Side::Server => {
            let mut config = ServerConfig::builder_with_provider(suite.provider())
                .with_safe_default_protocol_versions()?
                .with_no_client_auth()
                .with_single_cert(vec![certificate.into()], key.into())?;
            config.enable_secret_extraction = true;
            config.send_tls13_tickets = 0;
            ServerConnection::new(Arc::new(config))?.into()
        }
    })
}
