//! Disks: dm-crypt says itself whether it uses the pool.

use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::pool::{Pool, Verdict, copied, usage};
use super::sysfs::{entries, target, text};

const BLOCK: &str = "/sys/class/block";

pub fn examine(pool: &Pool) -> Result<Vec<(String, Verdict)>> {
    let mut findings = Vec::new();
    for disk in entries("/sys/block") {
        let device = format!("{BLOCK}/{disk}/device");
        if target(format!("{device}/driver")).as_deref() != Some("virtio_blk") {
            continue;
        }
        let volumes = encrypted_volumes(&disk)?;
        if volumes.is_empty() {
            let remedy = "Only ciphertext may be in shared memory. Put LUKS directly on the disk or a partition.";
            findings.push((disk.clone(), copied("dm-crypt does not use it", remedy)));
        }
        for (name, status) in volumes {
            let verdict = pool.obstacle(&device).unwrap_or_else(|| judge(&status));
            findings.push((format!("{disk}, volume {name}"), verdict));
        }
    }
    Ok(findings)
}

/// The name and status of each dm-crypt volume above a device, however far.
fn encrypted_volumes(device: &str) -> Result<Vec<(String, String)>> {
    let (directory, mut volumes) = (format!("{BLOCK}/{device}"), Vec::new());
    if let Some(name) = text(format!("{directory}/dm/name")) {
        volumes.extend(crypt_status(&name)?.map(|status| (name, status)));
    }
    let partitions = entries(&directory).into_iter().filter(|name| name.starts_with(device));
    for upper in partitions.chain(entries(format!("{directory}/holders"))) {
        volumes.extend(encrypted_volumes(&upper)?);
    }
    volumes.sort();
    volumes.dedup();
    Ok(volumes)
}

/// None if the volume is not dm-crypt's.
fn crypt_status(name: &str) -> Result<Option<String>> {
    let mut dmsetup = Command::new("dmsetup");
    let output = dmsetup.args(["status", "--noflush", "--", name]).output();
    let output = output.context("cannot run dmsetup; install it, and run this as root")?;
    ensure!(output.status.success(), "dmsetup cannot read the volume {name:?}; run this as root");
    Ok(String::from_utf8_lossy(&output.stdout).lines().find_map(|line| {
        let mut words = line.split_whitespace().skip(2);
        (words.next()? == "crypt").then(|| words.next().unwrap_or_default().to_owned())
    }))
}

fn judge(status: &str) -> Verdict {
    const XTS: &str = "Use --cipher aes-xts-plain64, on a CPU with AVX. Load aesni_intel before opening the volume.";
    match status {
        "shpool:on" => usage("crypt", "Read or write the volume."),
        "shpool:integrity" => copied(
            "integrity tags need the data in private memory",
            "That is their price. `gangway-guest disk` protects more, and is usually faster.",
        ),
        "shpool:device" => copied(
            "another layer lies between dm-crypt and the disk",
            "Put LUKS directly on the disk or a partition, and LVM or RAID on top of it.",
        ),
        "shpool:iv" => copied("its IV mode is not a plain one", XTS),
        "shpool:cipher" => copied("its cipher's driver is not safe on shared memory", XTS),
        _ => copied(
            "this kernel's patches are too old to tell",
            "It may well be zero-copy. Update the kernel to know.",
        ),
    }
}
