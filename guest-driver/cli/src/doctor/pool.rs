//! The state of the kernel's shared pool, and the verdicts that follow from it.

use std::fmt;

use super::sysfs;

const DIRECTORY: &str = "/sys/kernel/mm/shpool";
/// VIRTIO_F_ACCESS_PLATFORM
const USES_SWIOTLB: usize = 33;

pub enum Verdict {
    ZeroCopy(String),
    /// Nothing stands in the way, but nothing has used the pool.
    Ready(&'static str),
    /// Why, and what to do.
    Copied(String, String),
}

pub fn copied(cause: impl Into<String>, remedy: impl Into<String>) -> Verdict {
    Verdict::Copied(cause.into(), remedy.into())
}

impl fmt::Display for Verdict {
    fn fmt(&self, output: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ZeroCopy(evidence) => write!(output, "zero-copy ({evidence})"),
            Self::Ready(advice) => {
                write!(output, "ready for zero-copy, but unused so far\n    {advice}")
            }
            Self::Copied(cause, remedy) => {
                write!(output, "no zero-copy, because {cause}\n    {remedy}")
            }
        }
    }
}

pub enum Pool {
    Unpatched,
    Off,
    On { size: u64 },
}

fn counter(name: &str) -> Option<u64> {
    sysfs::text(format!("{DIRECTORY}/{name}"))?.parse().ok()
}

fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

impl Pool {
    pub fn find() -> Self {
        match counter("size_bytes") {
            None => Self::Unpatched,
            Some(0) => Self::Off,
            Some(size) => Self::On { size },
        }
    }

    pub fn describe(&self) -> Verdict {
        match *self {
            Self::Unpatched => copied(
                "it lacks gangway's patches",
                "Build a kernel package with `make kernel-deb`, install it and reboot.",
            ),
            Self::Off => copied(
                "its shared pool is off",
                "Boot with shpool=128M. If you did, `dmesg | grep shpool` says why there is none.",
            ),
            Self::On { size } => Verdict::ZeroCopy(format!("a shared pool of {}", mib(size))),
        }
    }

    /// What keeps all traffic of this virtio device, a directory in sysfs, from the pool.
    pub fn obstacle(&self, device: &str) -> Option<Verdict> {
        match self {
            Self::Unpatched | Self::Off => {
                Some(copied("the kernel has no shared pool", "See the first line."))
            }
            Self::On { .. } if !sysfs::has_feature(device, USES_SWIOTLB) => Some(copied(
                "the device is set up for a guest whose memory the host can read",
                "A confidential guest's VMM must give it iommu_platform=on. Other guests have no copy to save.",
            )),
            Self::On { .. } => None,
        }
    }
}

/// The verdict for a user of the pool that nothing else keeps from it.
pub fn usage(user: &str, how_to_start: &'static str) -> Verdict {
    let [cap, taken, misses] = ["max_bytes", "allocated_bytes", "misses"]
        .map(|name| counter(&format!("{user}/{name}")).unwrap_or(0));
    let evidence = format!("{} in this guest since boot", mib(taken));
    match (cap, taken, misses) {
        (0, ..) => copied("its cap is 0", format!("Write a size to {DIRECTORY}/{user}/max_bytes.")),
        (_, 0, 0) => Verdict::Ready(how_to_start),
        (.., 0) => Verdict::ZeroCopy(evidence),
        _ => Verdict::ZeroCopy(format!("{evidence}; refused {misses} times, so raise shpool=")),
    }
}
