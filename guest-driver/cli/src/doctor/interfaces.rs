//! Network interfaces, in each direction.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::pool::{Pool, Verdict, copied, usage};
use super::sysfs::{entries, has_feature, target, text};

/// VIRTIO_NET_F_MRG_RXBUF
const MERGEABLE_BUFFERS: usize = 15;

pub fn examine(pool: &Pool) -> Result<Vec<(String, Verdict)>> {
    let mut findings = Vec::new();
    for name in entries("/sys/class/net") {
        let directory = format!("/sys/class/net/{name}");
        let device = format!("{directory}/device");
        if target(format!("{device}/driver")).as_deref() != Some("virtio_net") {
            continue;
        }
        let sending = pool.obstacle(&device).unwrap_or_else(|| sending(&directory));
        let receiving = pool.obstacle(&device).map_or_else(|| receiving(&name, &device), Ok)?;
        findings.extend([
            (format!("{name}, sending"), sending),
            (format!("{name}, receiving"), receiving),
        ]);
    }
    Ok(findings)
}

fn sending(directory: &str) -> Verdict {
    let has_trusted_gcm = text("/proc/crypto").is_some_and(|drivers| {
        drivers.lines().any(|line| line.contains("generic-gcm-") && line.ends_with("-once"))
    });
    if let Some(master) = target(format!("{directory}/master")) {
        copied(
            format!("it is part of {}", master.escape_debug()),
            "Give the addresses and routes to this interface itself.",
        )
    } else if !has_trusted_gcm {
        copied(
            "no AES-GCM driver is safe on shared memory",
            "Load aesni_intel, on a CPU with AES-NI.",
        )
    } else {
        usage(
            "tls",
            "Have the program use kTLS with AES-GCM. In nginx, that is `ssl_conf_command Options KTLS;`.",
        )
    }
}

fn receiving(name: &str, device: &str) -> Result<Verdict> {
    Ok(if text("/sys/module/shpool/parameters/rx").as_deref() != Some("Y") {
        copied(
            "shpool.rx is off",
            "Boot with shpool.rx=1 if you accept that the host can change TCP payload until it is read.",
        )
    } else if !has_feature(device, MERGEABLE_BUFFERS) {
        copied("the device has no mergeable buffers", "The VMM must give it mrg_rxbuf=on.")
    } else if runs_xdp(name)? {
        copied(
            "an XDP program could rewrite shared buffers",
            "Detach it, or attach it in generic mode.",
        )
    } else {
        usage("rx", "Bring the interface up.")
    })
}

fn runs_xdp(name: &str) -> Result<bool> {
    /// XDP_ATTACHED_SKB
    const GENERIC: u64 = 2;
    let output = Command::new("ip").args(["-json", "link", "show", "dev", name]).output();
    let output = output.context("cannot run ip; install iproute2")?;
    let links: Value = serde_json::from_slice(&output.stdout).context("ip is not iproute2's")?;
    Ok(links[0]["xdp"]["mode"].as_u64().is_some_and(|mode| mode != GENERIC))
}
