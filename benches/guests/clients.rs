//! The host's TLS clients of a server in a guest.
//!
//! wrk and redis-benchmark would time the handshakes too, which can take an emulator a whole period.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::process::{ChildStdout, Stdio};
use std::time::Instant;

use gangway_rig::command;

use super::plain::PERIOD;
use super::site::Work;

pub const CONNECTIONS: u64 = 8;
/// Of a page, a value, a disk request or a row.
pub const OBJECT_LEN: usize = 64 << 10;

type Replies = BufReader<ChildStdout>;

pub fn fetch_pages(address: &str) -> Work {
    converse(
        &format!("{address}:443"),
        b"GET /page HTTP/1.1\r\nHost: bench.test\r\n\r\n",
        |replies| {
            assert_eq!(line(replies)?, "HTTP/1.1 200 OK");
            while !line(replies)?.is_empty() {}
            replies.read_exact(&mut vec![0; OBJECT_LEN])
        },
    )
}

pub fn set_values(address: &str) -> Work {
    let value = "x".repeat(OBJECT_LEN);
    let request = format!("*3\r\n$3\r\nSET\r\n$3\r\nkey\r\n${OBJECT_LEN}\r\n{value}\r\n");
    converse(&format!("{address}:6379"), request.as_bytes(), |replies| {
        line(replies).map(|reply| assert_eq!(reply, "+OK"))
    })
}

fn line(replies: &mut Replies) -> io::Result<String> {
    replies.lines().next().ok_or(io::ErrorKind::UnexpectedEof)?
}

/// Each connection has one request under way. The time starts when all have had a reply.
fn converse(server: &str, request: &[u8], read_reply: fn(&mut Replies) -> io::Result<()>) -> Work {
    const ANSWERS: &str = "the server answers";
    let connect = |_| {
        let flags = format!("s_client -quiet -no_ign_eof -nocommands -connect {server}");
        let mut openssl = command("openssl", &flags);
        openssl.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = openssl.spawn().expect("openssl is installed");
        let pipes = child.stdin.take().zip(child.stdout.take().map(BufReader::new));
        (pipes.expect("they were piped"), child)
    };
    let (mut pipes, children): (Vec<_>, Vec<_>) = (0..CONNECTIONS).map(connect).unzip();
    for (requests, replies) in &mut pipes {
        requests.write_all(request).and_then(|()| read_reply(replies)).expect(ANSWERS);
    }

    let (start, mut count) = (Instant::now(), 0);
    pipes.iter_mut().for_each(|(requests, _)| requests.write_all(request).expect(ANSWERS));
    let mut goes_on = true;
    while goes_on {
        goes_on = start.elapsed() < PERIOD;
        for (requests, replies) in &mut pipes {
            read_reply(replies).expect(ANSWERS);
            if goes_on {
                requests.write_all(request).expect(ANSWERS);
            }
        }
        count += CONNECTIONS;
    }
    let seconds = start.elapsed().as_secs_f64();
    drop(pipes);
    children.into_iter().for_each(|mut child| _ = child.wait());
    // The daemon's counts take in the first requests too.
    let bytes = (count + CONNECTIONS) as f64 * OBJECT_LEN as f64;
    Work { operations: count as f64, bytes, seconds }
}
