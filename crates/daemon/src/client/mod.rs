//! The commands that talk to a running daemon.

pub mod args;
pub mod capture;
pub mod copies;
pub mod devices;
pub mod stats;
mod table;
pub mod top;
pub mod vm;

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use serde_json::{Value, json};

use crate::config::{Device, Origin, Settings};
use crate::control::Request;

/// A resize waits for its store, and a removal for a flush.
const PATIENCE: Duration = Duration::from_secs(90);
const CONTROL_VARIABLE: &str = "GANGWAY_CONTROL";
const DEFAULT_CONTROL: &str = "/run/gangway/control.sock";

#[derive(clap::Args)]
pub struct Daemon {
    /// The daemon's control socket
    #[arg(long, value_name = "SOCKET", env = CONTROL_VARIABLE, default_value = DEFAULT_CONTROL)]
    control: PathBuf,
}

impl Daemon {
    /// The one that these settings are for. The service names its control socket by a flag.
    pub fn of(settings: &Settings) -> Self {
        let named = settings.control.clone().or(std::env::var_os(CONTROL_VARIABLE).map(Into::into));
        Self { control: named.unwrap_or(DEFAULT_CONTROL.into()) }
    }

    /// Those that have started.
    pub fn running_devices(&self) -> anyhow::Result<Vec<Device>> {
        let list = self.ask(&Request::List { name: None })?;
        items(&list, "devices")
            .filter(|listed| listed["state"] != "failed")
            .map(parse_listed)
            .collect()
    }

    pub fn ask(&self, request: &Request) -> anyhow::Result<Value> {
        self.open(request).map(|(reply, _)| reply)
    }

    /// Also returns what follows the answer.
    fn open(&self, request: &Request) -> anyhow::Result<(Value, BufReader<UnixStream>)> {
        let is_long = matches!(request, Request::Snapshot { .. } | Request::Move { .. });
        let connection = UnixStream::connect(&self.control);
        if connection.as_ref().is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            let advice = "use sudo, or join the group that the daemon has in control-group";
            bail!("this user may not open {}: {advice}", self.control.display());
        }
        let exchange = || {
            let mut stream = BufReader::new(connection?);
            stream.get_ref().set_read_timeout(Some(PATIENCE).filter(|_| !is_long))?;
            stream.get_mut().write_all(format!("{}\n", json!(request)).as_bytes())?;
            let mut line = String::new();
            stream.read_line(&mut line)?;
            anyhow::Ok((
                serde_json::from_str::<Value>(&line).context(if line.is_empty() {
                    "it has hung up"
                } else {
                    "it is not a control socket"
                })?,
                stream,
            ))
        };
        let (reply, rest) = exchange()
            .with_context(|| format!("no answer from a daemon at {}", self.control.display()))?;
        if let Some(error) = reply["error"].as_str() {
            bail!("the daemon says: {error}");
        }
        Ok((reply, rest))
    }
}

/// The flags of a command that asks once.
#[derive(clap::Args)]
pub struct Question {
    #[command(flatten)]
    daemon: Daemon,
    /// Print the daemon's whole answer as JSON
    #[arg(long)]
    json: bool,
}

impl Question {
    fn ask(
        &self,
        request: &Request,
        put_in_words: impl FnOnce(&Value) -> String,
    ) -> anyhow::Result<Value> {
        let reply = self.daemon.ask(request)?;
        self.show(&reply, put_in_words).map(|()| reply)
    }

    fn show(
        &self,
        reply: &Value,
        put_in_words: impl FnOnce(&Value) -> String,
    ) -> anyhow::Result<()> {
        print(&if self.json { format!("{reply:#}\n") } else { put_in_words(reply) })
    }
}

/// A reader that has seen enough is no error.
pub fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints what the daemon has to say of a device that a command has touched.
fn pass_warnings_on(device: &Value) {
    for warning in items(device, "warnings").chain([&device["cause"]]).filter_map(Value::as_str) {
        eprintln!("gangway: warning: {}: {warning}", text(&device["name"]));
    }
}

fn version(reply: &Value) -> String {
    reply["version"].as_str().map(|it| format!("The daemon is gangway {it}.\n")).unwrap_or_default()
}

/// A device as `list` gives it.
fn parse_listed(listed: &Value) -> anyhow::Result<Device> {
    let (kind, keys) = serde_json::from_value(json!([listed["kind"], listed["keys"]]))?;
    Ok(Device::new(kind, Origin::Live, keys)?)
}

fn items<'a>(reply: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> + Clone + use<'a> {
    reply[list].as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
