//! `gangway-witness`: what a tenant runs out of the host's reach.

use std::io::{Write, stdout};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};
use gangway_witness::{DEFAULT_PORT, Server};

/// Makes a rollback or a second copy of a sealed disk fail.
#[derive(Parser)]
#[command(name = "gangway-witness", version)]
struct Arguments {
    /// Where the key and the records are kept
    #[arg(
        long,
        global = true,
        value_name = "DIRECTORY",
        default_value = "/var/lib/gangway-witness"
    )]
    state: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make a key if there is none, and print the address for `gangway-guest disk format --witness`
    Init {
        /// The name or IP address at which guests reach this machine, with a port if that is not 7461
        host: String,
    },
    /// Answer guests
    Serve {
        #[arg(long, value_name = "IP:PORT", default_value_t = (Ipv6Addr::UNSPECIFIED, DEFAULT_PORT).into())]
        listen: SocketAddr,
    },
}

fn main() -> ExitCode {
    run(Arguments::parse()).map_or_else(
        |error| {
            eprintln!("gangway-witness: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn run(Arguments { state, command }: Arguments) -> anyhow::Result<()> {
    match command {
        Command::Init { host } => {
            let address = gangway_witness::init(&state, with_port(host))?;
            Ok(writeln!(stdout(), "{}", String::from(address))?)
        }
        Command::Serve { listen } => {
            let server = Server::open(&state)?;
            let listener =
                TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
            eprintln!("gangway-witness: listening on {}", listener.local_addr()?);
            server.run(&listener)
        }
    }
}

fn with_port(host: String) -> String {
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, DEFAULT_PORT).to_string(),
        Err(_) if host.contains(':') => host,
        Err(_) => format!("{host}:{DEFAULT_PORT}"),
    }
}
