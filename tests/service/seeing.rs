//! `top`, the metrics, `capture` and `doctor`, each read by the tool that an operator would use.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;

use gangway_rig::{Guest, GuestConfig, Network, Process, command, run, wait_until};

use crate::support::*;

const ODD_NAME: &str = "é\"<b>\\$x";

#[test]
fn top_draws_in_a_terminal_waits_for_a_daemon_that_restarts_and_cleans_up() {
    let mut host = Host::start(&format!(
        "--blk socket=disk.sock,path=disk.img,name={ODD_NAME} --net socket=port.sock"
    ));
    let socket = host.path("tmux.sock");
    let tmux = |arguments: &[&str]| run(command("tmux", "-u -S").arg(&socket).args(arguments));
    let line = format!(
        "echo before; {BINARY} top --control {} --interval 200ms; echo ended $?; sleep 200",
        host.path("control.sock").display()
    );
    tmux(&["new-session", "-d", "-x", "80", "-y", "24", &line]);
    let screen = || tmux(&["capture-pane", "-p"]);

    let mut disk = Disk::connect(&host, "disk.sock");
    wait_until("top shows the disk's traffic and latency", || {
        (0..100).for_each(|_| disk.assert_works());
        screen().lines().any(|row| {
            let cells: Vec<_> = row.split_whitespace().collect();
            matches!(cells[..], [ODD_NAME, "connected", iops, _, _, latency, ..] if iops != "0" && latency.ends_with('s'))
        })
    });
    assert!(
        ["Poller load", "SEG/F", "DROPS"].iter().all(|part| screen().contains(part)),
        "{}",
        screen()
    );
    host.process.kill();
    wait_until("top says so", || screen().contains("no answer"));
    host.start_again();
    wait_until("top is back", || screen().contains("waiting"));
    tmux(&["send-keys", "q"]);
    wait_until("the old screen is back", || screen() == "before\nended 0");
    tmux(&["kill-server"]);
    assert!(host.control("top", "--interval 10ms").contains(ODD_NAME));
}

#[test]
fn the_metrics_pass_promtool_and_stay_on_loopback() {
    let network = Network::enter();
    network.ip("link set lo up");
    let listeners = || run(&mut command("ss", "--listening --tcp --numeric --no-header"));
    let _quiet = Host::start("");
    assert_eq!(listeners(), "");
    let host = Host::start(&format!(
        "--metrics 9477 --blk socket=disk.sock,path=disk.img,name={ODD_NAME} --net socket=port.sock"
    ));
    assert!(listeners().contains("127.0.0.1:9477"));
    Disk::connect(&host, "disk.sock").assert_works();
    host.wait_for_counter(ODD_NAME, "reads", 1);

    let _silent = TcpStream::connect("127.0.0.1:9477").unwrap();
    assert!(http_get("/").starts_with("HTTP/1.1 404"));
    let metrics = http_get("/metrics").split_once("\r\n\r\n").unwrap().1.to_owned();
    assert!(
        metrics.contains(r#"gangway_read_bytes_total{device="é\"<b>\\$x",kind="blk"} 512"#),
        "{metrics}"
    );
    for device in [ODD_NAME, "port"].map(|name| host.device(name)) {
        for (field, _) in device.as_object().unwrap().iter().filter(|(_, value)| value.is_u64()) {
            let part = match (field.as_str(), field.split_once("_dropped_")) {
                (_, Some((_, cause))) => format!("cause=\"{cause}\""),
                ("size", _) => "gangway_disk_size_bytes{".into(),
                ("poller_nanos", _) => "gangway_device_poller_seconds_total{".into(),
                _ if field.starts_with("latency") => "gangway_request_latency_seconds_sum{".into(),
                _ => format!("gangway_{}_total{{", field.replace("nanos", "seconds")),
            };
            assert!(metrics.contains(&part), "no metric for {field}");
        }
    }
    fs::write(host.path("metrics"), metrics).unwrap();
    let promtool = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/tools/promtool");
    run(command(promtool, "check metrics").stdin(fs::File::open(host.path("metrics")).unwrap()));
}

#[test]
fn tcpdump_reads_a_capture_of_both_directions_and_of_one_port_alone() {
    let host = Host::start(
        "--net socket=a.sock --net socket=b.sock --net socket=c.sock,switch=other --blk socket=disk.sock,null=1M",
    );
    let [mut a, mut b, mut c] =
        ["a.sock", "b.sock", "c.sock"].map(|socket| Nic::connect(&host, socket, PLAIN));
    let capture = |flags: &str, file: &str| {
        let line = format!("capture --control control.sock b --write {file} {flags}");
        let mut process = Process::spawn(command(BINARY, &line), host.directory.path(), file);
        process.wait_until_ready(|_| host.path(file).metadata().is_ok_and(|file| file.len() > 0));
        process
    };
    let mut captures =
        [capture("", "whole.pcap"), capture("--count 2 --snap-len 60", "short.pcap")];
    b.send(&frame(2, 1, 70));
    c.send(&frame(3, 4, 80));
    // A run like this would take the express path.
    let staged = a.stage(&Flow { ipv6: false, port: 80 }.frame(0, 1));
    a.offer([staged; 20]);
    (0..20).for_each(|_| _ = b.receive());
    host.control("remove", "--force b");
    for process in &mut captures {
        wait_until("the capture ends", || process.has_exited());
        assert!(process.terminate().success());
    }

    let dump = |file| {
        run(command("tcpdump", "-nn -e -vv -r -").stdin(fs::File::open(host.path(file)).unwrap()))
    };
    let whole = dump("whole.pcap");
    assert_eq!(whole.matches("02:00:00:00:00:02 > 02:00:00:00:00:01").count(), 1, "{whole}");
    assert!(
        whole.matches("(correct)").count() == 20 && !whole.contains("02:00:00:00:00:03"),
        "{whole}"
    );
    assert_eq!(host.path("short.pcap").metadata().unwrap().len(), 24 + 2 * (16 + 60));
    assert_daemon_refuses(&host, "capture", "disk", "is a disk");
}

#[test]
fn a_capture_that_nobody_reads_slows_no_port() {
    let host = Host::with_neighbour("");
    let mut stream = std::os::unix::net::UnixStream::connect(host.path("control.sock")).unwrap();
    stream.write_all(b"{\"command\": \"capture\", \"name\": \"west\"}\n").unwrap();
    stream.read_exact(&mut [0; 8]).unwrap();
    (0..100).for_each(|_| host.assert_neighbour_is_served());
    drop(stream);
    host.wait_for_log("a capture was too slow");
}

#[test]
fn the_doctor_covers_each_topic() {
    let _network = Network::enter();
    let report = run(&mut command(BINARY, "doctor --poll-cpus 0"));
    assert!(report.starts_with("ok   io_uring") && report.contains("ok   TUN"), "{report}");
    for topic in ["AF_XDP", "CPU isolation", "NUMA", "SEV or TDX", "Posted interrupts"] {
        assert!(report.contains(&format!(" {topic}: ")), "{report}");
    }
}

#[test]
fn qemus_usual_mistakes_get_a_line_with_the_fix() {
    let host = Host::start("--blk socket=disk.sock,path=disk.img,queues=2");
    for (queues, fix) in [(3, "raise queues="), (1, "share the guest's memory")] {
        let machine = format!(
            "-chardev socket,id=disk,path=disk.sock -device vhost-user-blk-pci,chardev=disk,num-queues={queues}"
        );
        let _guest = Guest::launch(
            host.directory.path(),
            GuestConfig { machine: &machine, ..GuestConfig::BARE },
        );
        host.wait_for_log(fix);
    }
}
