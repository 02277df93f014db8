//! The program, with its real client, on the loopback of a namespace.

use std::io::Write;
use std::net::TcpStream;
use std::path::Path;

use gangway_rig::{Network, Process, command, run};
use gangway_sealed::{Refusal, Witness};
use gangway_witness::{Client, Credential};

const BINARY: &str = env!("CARGO_BIN_EXE_gangway-witness");

fn init(directory: &Path) -> String {
    run(command(BINARY, "init 127.0.0.1 --state").arg(directory))
}

fn serve(directory: &Path) -> Process {
    let mut serve = command(BINARY, "serve --listen 127.0.0.1:7461 --state");
    serve.arg(directory);
    let mut witness = Process::spawn(serve, directory, "witness");
    witness.wait_until_ready(|_| TcpStream::connect("127.0.0.1:7461").is_ok());
    witness
}

fn client(address: &str, credential: &Credential) -> Client {
    Client::new(&address.parse().unwrap(), credential).unwrap()
}

#[test]
fn only_the_last_claimant_advances_and_a_kill_loses_nothing() {
    Network::enter().ip("link set lo up");
    let (directory, credential) = (tempfile::tempdir().unwrap(), Credential::random());
    let address = init(directory.path());
    let mut witness = serve(directory.path());
    assert_eq!(init(directory.path()), address);
    let [mut first, mut second] = [(); 2].map(|()| client(&address, &credential));
    assert_eq!(first.claim(), Err(Refusal::Unknown));
    first.create(&[0; 128]).unwrap();
    assert_eq!(first.create(&[9; 128]), Err(Refusal::Replaced));
    assert_eq!(first.advance(&[0; 128], &[1; 128]), Err(Refusal::Replaced));
    assert_eq!(first.claim(), Ok([0; 128]));
    for number in 0..10 {
        first.advance(&[number; 128], &[number + 1; 128]).unwrap();
        witness.kill();
        assert!(matches!(second.read(), Err(Refusal::Unreachable(_))));
        witness = serve(directory.path());
        assert_eq!(second.read(), Ok([number + 1; 128]));
        first.advance(&[number; 128], &[number + 1; 128]).unwrap();
    }
    assert_eq!(first.advance(&[3; 128], &[4; 128]), Err(Refusal::Replaced));
    assert_eq!(second.claim(), Ok([10; 128]));
    assert_eq!(first.advance(&[10; 128], &[11; 128]), Err(Refusal::Replaced));
    second.advance(&[10; 128], &[12; 128]).unwrap();
}

#[test]
fn the_wrong_pin_token_or_credential_gets_nothing() {
    Network::enter().ip("link set lo up");
    let (directory, credential) = (tempfile::tempdir().unwrap(), Credential::random());
    let (address, other) = (init(directory.path()), init(&directory.path().join("other")));
    let _witness = serve(directory.path());
    TcpStream::connect("127.0.0.1:7461").unwrap().write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let _silent = TcpStream::connect("127.0.0.1:7461").unwrap();
    client(&address, &credential).create(&[1; 128]).unwrap();

    assert!(client(&other, &credential).read().unwrap_err().to_string().contains("pinned key"));
    assert_eq!(client(&address, &Credential::random()).claim(), Err(Refusal::Unknown));
    let guessed = format!("{}/{}", address.rsplit_once('/').unwrap().0, "0".repeat(32));
    assert_eq!(client(&guessed, &Credential::random()).create(&[2; 128]), Err(Refusal::Uninvited));
    assert_eq!(client(&address, &credential).read(), Ok([1; 128]));
}
