//! Mutual TLS 1.3 with raw public keys (RFC 7250), so that no trust rests on a name or a clock.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use ring::signature::Ed25519KeyPair;
use rustls::client::AlwaysResolvesClientRawPublicKeys;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::ring::sign::any_eddsa_type;
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};
use serde::{Deserialize, Serialize};

use crate::address::Pin;

/// For ALPN. It ends in the protocol's version.
const PROTOCOL: &[u8] = b"gangway-witness/1";

/// An Ed25519 private key, in PKCS #8.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credential(#[serde(with = "hex")] Vec<u8>);

impl Credential {
    pub fn random() -> Self {
        let key =
            Ed25519KeyPair::generate_pkcs8(&SystemRandom::new()).expect("Linux has getrandom");
        Self(key.as_ref().into())
    }

    fn key(&self) -> Result<Arc<CertifiedKey>, Error> {
        let key = any_eddsa_type(&self.0.as_slice().into())?;
        let public = key.public_key().expect("an Ed25519 key has one").to_vec();
        Ok(Arc::new(CertifiedKey::new(vec![public.into()], key)))
    }

    pub(crate) fn pin(&self) -> Result<Pin, Error> {
        Ok(pin(&self.key()?.cert[0]))
    }

    pub(crate) fn client_config(&self, server: Pin) -> Result<ClientConfig, Error> {
        let mut config = ClientConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Pinned(server)))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
                self.key()?,
            )));
        (config.alpn_protocols, config.enable_sni) = (vec![PROTOCOL.into()], false);
        Ok(config)
    }

    pub(crate) fn server_config(&self) -> Result<ServerConfig, Error> {
        let mut config = ServerConfig::builder_with_provider(provider().into())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(Arc::new(AnyKey))
            .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(self.key()?)));
        config.alpn_protocols = vec![PROTOCOL.into()];
        config.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(config)
    }
}

#[allow(
    deprecated,
    reason = "a head stays sealed under the disk's key, even if TLS is broken later"
)]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub fn pin(public_key: &[u8]) -> Pin {
    digest(&SHA256, public_key).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// What both verifiers say of signatures.
macro_rules! verify_raw_keys {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            key: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &key.as_ref().into(),
                signature,
                &algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

#[derive(Debug)]
struct Pinned(Pin);

impl ServerCertVerifier for Pinned {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match pin(key) == self.0 {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(Error::General("the server does not have the pinned key".into())),
        }
    }

    verify_raw_keys!();
}

/// A client's key names its record, so it reaches no other.
#[derive(Debug)]
struct AnyKey;

impl ClientCertVerifier for AnyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    verify_raw_keys!();
}

/// A connection with a deadline, which a peer cannot put off by sending a byte at a time.
pub struct Timed {
    stream: TcpStream,
    deadline: Instant,
}

impl Timed {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self { stream, deadline: Instant::now() })
    }

    pub fn allow(&mut self, time: Duration) -> io::Result<()> {
        self.deadline = Instant::now() + time;
        self.stream.set_write_timeout(Some(time))
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        self.stream.set_read_timeout(Some(left))?;
        self.stream.read(buffer).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => io::ErrorKind::TimedOut.into(),
            _ => error,
        })
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
