//! What merging buys a stock guest that bounces every buffer, when segments come in wire-sized.

use std::cell::RefCell;
use std::io::Write;
use std::time::{Duration, Instant};

use gangway_rig::{Guest, GuestConfig, HOST_V4, accelerator, serve_once};

use crate::Bench;
use crate::rounds::{Contender, Spread, compare};

const WARM_UP: Duration = Duration::from_secs(1);
const MEASURE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy)]
pub enum Uplink {
    Tap,
    Xdp,
}

/// `sender` is the congestion control of the host, and `hold` the value of `coalesce-hold`.
pub fn download(bench: &Bench, uplink: Uplink, sender: &str, hold: &str) -> String {
    let merging = RefCell::new(Vec::new());
    let on = Contender::new("coalesce=on", || {
        let (rate, segments_a_frame) =
            measure(bench, uplink, sender, &format!("coalesce-hold={hold}"));
        merging.borrow_mut().push(segments_a_frame);
        rate
    });
    let off = Contender::new("coalesce=off", || measure(bench, uplink, sender, "coalesce=off").0);
    let table = compare("Mbit/s", &[on, off]);
    let label = format!("segments a frame, of all frames ({})", accelerator());
    table + &Spread::of(&merging.into_inner()).row(&label, "")
}

/// Returns the rate, and the frames that came from the uplink for each that the guest got.
fn measure(bench: &Bench, uplink: Uplink, congestion: &str, keys: &str) -> (f64, f64) {
    let (network, directory) =
        (&bench.network, tempfile::tempdir().expect("no temporary directory"));
    let (spec, link) = match uplink {
        Uplink::Tap => ("tap=tap0", "tap0"),
        Uplink::Xdp => {
            network.lay_cable(1);
            ("xdp=nic0", "far0")
        }
    };
    let devices =
        format!("--net socket=net.sock,mac=52:54:00:00:00:02,{keys} --uplink {spec},name=uplink");
    let daemon = bench.start_daemon(directory.path(), &devices);
    network.configure(link);
    // On the route, since a connection that begins with BBR keeps its pacing.
    network.ip(&format!("route add 192.0.2.2 dev {link} congctl {congestion}"));
    network.forbid_large_frames(link);
    let mut guest =
        Guest::boot(directory.path(), GuestConfig { net: Some("net.sock"), ..GuestConfig::BARE });

    let (address, sender) = serve_once(HOST_V4, |mut stream| {
        let block = vec![7; 1 << 20];
        let [_, rate] = [WARM_UP, MEASURE].map(|period| {
            let (start, mut bytes) = (Instant::now(), 0);
            while start.elapsed() < period {
                stream.write_all(&block).expect("the guest reads");
                bytes += block.len();
            }
            8.0 * bytes as f64 / start.elapsed().as_secs_f64() / 1e6
        });
        rate
    });
    guest.run(&format!("nc {HOST_V4} {} -e dd of=/dev/null bs=1M", address.port()));
    let rate = sender.join().expect("the sender does not panic");
    let ratio =
        daemon.counter("uplink", "tx_frames") as f64 / daemon.counter("net", "rx_frames") as f64;
    network.ip(&format!("link delete {link}"));
    (rate, ratio)
}
