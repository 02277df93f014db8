//! The papers' workloads, on kTLS and dm-crypt.

use std::net::TcpStream;
use std::time::Instant;

use gangway_probe::{Suite, TlsStream};
use gangway_rig::Guest;

use super::clients::{CONNECTIONS, OBJECT_LEN, fetch_pages, set_values};
use super::plain::{PERIOD, fio, receive, send};
use super::site::{Device, Vm, Work, Workload};

const SUITE: Suite = Suite::Tls13Aes128;

const TLS: Workload = Workload {
    name: "TLS receive",
    operations: "MB",
    device: Device::Net,
    prepare: |_| (),
    run: |vm| {
        on_ktls(vm, 1, |vm| send(vm, |host| format!("probe drain {host} --tls {SUITE:?}"), accept))
    },
};
pub const CRYPT: Workload = Workload {
    name: "fio on dm-crypt",
    operations: "requests",
    device: Device::Disk,
    prepare: |guest| encrypt(guest, ""),
    run: |vm| {
        fio(
            vm,
            &format!(
                "--filename=/dev/mapper/secret --rw=randrw --bs={OBJECT_LEN} --iodepth=16 --ioengine=libaio"
            ),
        )
    },
};

pub const ENCRYPTED: [Workload; 7] = [
    TLS,
    Workload {
        name: "TLS send",
        run: |vm| {
            on_ktls(vm, 1, |vm| {
                receive(vm, |host| format!("probe flood {host} --tls {SUITE:?}"), accept)
            })
        },
        ..TLS
    },
    Workload {
        name: "nginx",
        operations: "requests",
        prepare: start_nginx,
        run: |vm| on_ktls(vm, CONNECTIONS, |vm| fetch_pages(&vm.address)),
        ..TLS
    },
    Workload {
        name: "Redis",
        operations: "requests",
        prepare: start_redis,
        run: |vm| on_ktls(vm, CONNECTIONS, |vm| set_values(&vm.address)),
        ..TLS
    },
    CRYPT,
    Workload {
        name: "fio on dm-crypt and dm-integrity",
        prepare: |guest| encrypt(guest, "--integrity hmac-sha256"),
        ..CRYPT
    },
    Workload {
        name: "SQLite",
        operations: "commits",
        prepare: make_database,
        run: commit_rows,
        ..CRYPT
    },
];

fn accept(stream: TcpStream) -> anyhow::Result<TlsStream> {
    gangway_probe::accept(stream, SUITE)
}

/// Checks that the guest's kernel took over both directions of so many connections.
fn on_ktls(vm: &mut Vm, connections: u64, work: fn(&mut Vm) -> Work) -> Work {
    let taken_over = |vm: &mut Vm| {
        let counts = vm.guest.run("awk '/^Tls[RT]xSw/ { print $2 }' /proc/net/tls_stat");
        counts.lines().map(|count| count.parse::<u64>().expect("it is a count")).collect::<Vec<_>>()
    };
    let (before, work, after) = (taken_over(vm), work(vm), taken_over(vm));
    let is_in_use = [0, 1].iter().all(|&way| after[way] - before[way] >= connections);
    assert!(is_in_use, "kTLS was not in use: {before:?} became {after:?}");
    work
}

fn write_file(guest: &mut Guest, path: &str, lines: &[&str]) {
    guest.run(&format!("printf '%s\\n' '{}' >{path}", lines.join("' '")));
}

/// With TLS 1.2, since OpenSSL 3.0 leaves only the sending of TLS 1.3 to the kernel.
fn set_up_openssl(guest: &mut Guest) {
    guest.run(
        "openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
         -subj /CN=bench.test -keyout /tmp/key -out /tmp/certificate",
    );
    let sections = [
        "openssl_conf = init",
        "[init]",
        "ssl_conf = ssl",
        "[ssl]",
        "system_default = tls",
        "[tls]",
    ];
    write_file(guest, "/tmp/openssl.conf", &[&sections[..], &["Options = KTLS"]].concat());
}

const CIPHER: &str = "ECDHE-ECDSA-AES128-GCM-SHA256";

fn start_nginx(guest: &mut Guest) {
    set_up_openssl(guest);
    let server = format!(
        "server {{ listen 443 ssl; root /tmp; ssl_certificate certificate; ssl_certificate_key key; \
         ssl_protocols TLSv1.2; ssl_ciphers {CIPHER}; }}"
    );
    let lines = [
        "user root; master_process off; pid nginx.pid; events {}",
        "http { access_log off; sendfile on; keepalive_requests 1000000000;",
        &server,
        "}",
    ];
    write_file(guest, "/tmp/nginx.conf", &lines);
    guest.run(&format!(
        "mkdir -p /etc /var/lib/nginx; echo root:x:0:0::: >/etc/passwd; echo root:x:0: >/etc/group; \
         head -c {OBJECT_LEN} /dev/urandom >/tmp/page; \
         OPENSSL_CONF=/tmp/openssl.conf nginx -e /tmp/nginx.log -p /tmp -c nginx.conf"
    ));
}

fn start_redis(guest: &mut Guest) {
    set_up_openssl(guest);
    guest.run(&format!(
        "OPENSSL_CONF=/tmp/openssl.conf redis-server --daemonize yes --save '' --protected-mode no \
         --port 0 --tls-port 6379 --tls-cert-file /tmp/certificate --tls-key-file /tmp/key --tls-auth-clients no \
         --tls-protocols TLSv1.2 --tls-ciphers {CIPHER}; until netstat -ltn | grep :6379; do sleep 0.1; done"
    ));
}

fn encrypt(guest: &mut Guest, flags: &str) {
    guest.format_luks("/dev/vda", &format!("--sector-size 4096 {flags}"));
    guest.open_luks("/dev/vda", "");
}

fn make_database(guest: &mut Guest) {
    encrypt(guest, "");
    guest.run(
        "/sbin/mke2fs -q -t ext4 -E lazy_itable_init=0 /dev/mapper/secret; mkdir /data; mount /dev/mapper/secret /data; \
         sqlite3 /data/db 'pragma journal_mode = wal; create table t(id integer primary key, body)'",
    );
}

/// Each commit replaces one of 100 rows, and is synced.
fn commit_rows(vm: &mut Vm) -> Work {
    // As many as fill the period, by the last run.
    let count = vm.last_rate.map_or(100.0, |rate| (rate * PERIOD.as_secs_f64()).ceil());
    vm.guest.run(&format!(
        "seq {count} | sed 's/.*/replace into t values (& % 100, randomblob({OBJECT_LEN}));/' >/tmp/script"
    ));
    let start = Instant::now();
    vm.guest.run("sqlite3 -bail -cmd 'pragma synchronous = full' /data/db </tmp/script");
    let seconds = start.elapsed().as_secs_f64();
    Work { operations: count, bytes: count * OBJECT_LEN as f64, seconds }
}
