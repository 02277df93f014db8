//! QEMU's machine protocol.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use crate::{PATIENCE, wait_until};

pub struct Monitor(BufReader<UnixStream>);

impl Monitor {
    /// What QEMU must be given.
    pub const ARGUMENTS: &str = "-qmp unix:qmp.sock,server=on,wait=off";

    pub fn connect(directory: &Path) -> Self {
        let mut stream = None;
        wait_until("QEMU listens", || {
            stream = UnixStream::connect(directory.join("qmp.sock")).ok();
            stream.is_some()
        });
        let stream = stream.expect("it has connected");
        stream.set_read_timeout(Some(PATIENCE)).expect("it is a socket");
        let mut monitor = Self(BufReader::new(stream));
        monitor.execute("qmp_capabilities", json!({}));
        monitor
    }

    /// Runs a command that must succeed.
    #[track_caller]
    pub fn execute(&mut self, command: &str, arguments: Value) -> Value {
        let request = json!({ "execute": command, "arguments": arguments });
        writeln!(self.0.get_mut(), "{request}").expect("QEMU is there");
        loop {
            let mut line = String::new();
            self.0.read_line(&mut line).expect("QEMU answers");
            let mut answer: Value = serde_json::from_str(&line).expect("QEMU is there");
            assert!(answer["error"].is_null(), "{command}: {answer}");
            if !answer["return"].is_null() {
                return answer["return"].take();
            }
        }
    }
}
