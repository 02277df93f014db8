//! `gangway doctor`: looks at what the host offers the daemon, and says what to do about it.

use std::fs::{self, File};
use std::path::Path;

use gangway_poll::Pool;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, socket};

use crate::client::print;
use crate::config::{CpuList, Flags, Spec, UplinkKind};

/// What is well, or what is not and how to mend it.
type Finding = Result<String, String>;

/// Only a daemon that could not start at all is a failure.
pub fn run(flags: &Flags) -> anyhow::Result<()> {
    let config = flags.load()?;
    let pollers = Pool::start(&config.settings.poll_cpus()?, config.settings.spin());
    let cpus: Vec<usize> =
        pollers.iter().flat_map(Pool::pollers).map(|poller| poller.cpu()).collect();
    let nics = config.devices.iter().filter_map(|device| match &device.spec {
        Spec::Uplink(uplink) if matches!(uplink.kind, UplinkKind::Xdp) => {
            Some(uplink.interface.name.as_str())
        }
        _ => None,
    });
    let sys = Sys(Path::new("/sys"));
    let findings = [
        (
            "io_uring",
            pollers.as_ref().map(|_| "the pollers start".into()).map_err(ToString::to_string),
        ),
        ("TUN", tun()),
        ("AF_XDP", xdp()),
        ("CPU isolation", sys.isolation(&cpus)),
        ("NUMA", sys.placement(&cpus, nics)),
        ("SEV or TDX", sys.confidentiality()),
        ("Posted interrupts", sys.posted_interrupts()),
    ];
    for (topic, finding) in findings {
        let (Ok(text) | Err(text)) = &finding;
        print(&format!("{:<5}{topic}: {text}\n", if finding.is_ok() { "ok" } else { "no" }))?;
    }
    anyhow::ensure!(pollers.is_ok(), "the daemon cannot run here");
    Ok(())
}

fn tun() -> Finding {
    let advice = |error| {
        format!(
            "/dev/net/tun: {error}. For TAP uplinks, run `modprobe tun` and let the daemon's user open it"
        )
    };
    File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")
        .map(|_| "TAP uplinks can be opened".into())
        .map_err(advice)
}

fn xdp() -> Finding {
    match socket(AddressFamily::XDP, SocketType::RAW, None) {
        Ok(_) => Ok("a NIC can be an uplink".into()),
        Err(Errno::PERM) => Err("this user lacks CAP_NET_RAW. For xdp= uplinks, give the daemon that, CAP_NET_ADMIN and CAP_BPF".into()),
        Err(error) => Err(format!("{error}. For xdp= uplinks, use a kernel with CONFIG_XDP_SOCKETS")),
    }
}

/// Where sysfs is.
struct Sys<'a>(&'a Path);

impl Sys<'_> {
    fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.0.join(path)).ok().map(|text| text.trim().to_owned())
    }

    fn cpus(&self, path: &str) -> Vec<usize> {
        self.read(path)
            .and_then(|text| text.parse::<CpuList>().ok())
            .map(|list| list.0)
            .unwrap_or_default()
    }

    /// `None` if the module is not loaded, or too old to have the parameter.
    fn is_on(&self, module: &str, parameter: &str) -> Option<bool> {
        self.read(&format!("module/{module}/parameters/{parameter}"))
            .map(|value| value == "Y" || value == "1")
    }

    fn isolation(&self, pollers: &[usize]) -> Finding {
        let isolated = ["devices/system/cpu/isolated", "fs/cgroup/cpuset.cpus.isolated"]
            .map(|path| self.cpus(path))
            .concat();
        if pollers.iter().all(|cpu| isolated.contains(cpu)) {
            return Ok("every poller has its CPU to itself".into());
        }
        let list = pollers.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        Err(format!(
            "other tasks can hold up the pollers. Boot with isolcpus={list} nohz_full={list}, \
             set poll-cpus to {list}, and pin vCPUs elsewhere"
        ))
    }

    fn placement<'a>(&self, pollers: &[usize], mut nics: impl Iterator<Item = &'a str>) -> Finding {
        let nodes = self.cpus("devices/system/node/online");
        let has_poller = |node: &usize| {
            self.cpus(&format!("devices/system/node/node{node}/cpulist"))
                .iter()
                .any(|cpu| pollers.contains(cpu))
        };
        let used: Vec<usize> = nodes.iter().copied().filter(has_poller).collect();
        let far_nic = nics.find_map(|nic| {
            let node = self.read(&format!("class/net/{nic}/device/numa_node"))?.parse().ok()?;
            (!used.contains(&node)).then_some((nic, node))
        });
        match (&used[..], far_nic) {
            _ if nodes.len() < 2 => Ok("the host has one node".into()),
            (_, Some((nic, node))) => Err(format!("{nic} is on node {node}, which has no poller. Choose poll-cpus there")),
            ([node], None) => Ok(format!("the pollers are on node {node}; keep the guests' memory and vCPUs there too")),
            _ => Err("the pollers are on several nodes, and any of them may get any queue. Run a daemon for each node".into()),
        }
    }

    fn confidentiality(&self) -> Finding {
        match (self.is_on("kvm_amd", "sev_snp"), self.is_on("kvm_intel", "tdx")) {
            (Some(true), _) => Ok("KVM has SEV-SNP".into()),
            (_, Some(true)) => Ok("KVM has TDX".into()),
            (Some(false), _) => Err("SEV-SNP is off. Enable it in the firmware, and boot with kvm_amd.sev_snp=1".into()),
            (_, Some(false)) => Err("TDX is off. Enable it in the firmware, and boot with nohibernate kvm_intel.tdx=1".into()),
            (None, None) => Err("KVM has neither, so only ordinary VMs can run. Load kvm_amd or kvm_intel on a kernel that has them".into()),
        }
    }

    fn posted_interrupts(&self) -> Finding {
        match (self.is_on("kvm_amd", "avic"), self.is_on("kvm_intel", "enable_apicv")) {
            (Some(true), _) => Ok("AVIC is on, but only for ordinary VMs. SEV guests never get it, so let those poll".into()),
            (_, Some(true)) => Ok("APICv is on".into()),
            (Some(false), _) => Err("each interrupt costs an exit. Let guests poll. kvm_amd.avic=1 helps ordinary VMs, but no SEV guest".into()),
            (_, Some(false)) => Err("each interrupt costs an exit. Boot with kvm_intel.enable_apicv=1, or let guests poll".into()),
            (None, None) => Err("KVM does not say. Load kvm_amd or kvm_intel".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_follow_sysfs() {
        let root = tempfile::tempdir().unwrap();
        let (sys, set) = (Sys(root.path()), |path: &str, text: &str| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| fs::write(path, format!("{text}\n")))
                .unwrap();
        });
        assert!(sys.isolation(&[2, 3]).unwrap_err().contains("isolcpus=2,3"));
        set("devices/system/cpu/isolated", "2-5");
        assert!(sys.isolation(&[2, 3]).is_ok());

        set("devices/system/node/online", "0-1");
        set("devices/system/node/node0/cpulist", "0-3");
        set("devices/system/node/node1/cpulist", "4-7");
        set("class/net/eno1/device/numa_node", "1");
        assert!(
            sys.placement(&[2], ["eno1"].into_iter()).unwrap_err().contains("eno1 is on node 1")
        );
        assert!(sys.placement(&[2, 4], [].into_iter()).is_err());
        assert!(sys.placement(&[4, 5], ["eno1"].into_iter()).is_ok());

        assert!(sys.confidentiality().is_err() && sys.posted_interrupts().is_err());
        set("module/kvm_amd/parameters/sev_snp", "Y");
        set("module/kvm_amd/parameters/avic", "N");
        assert!(sys.confidentiality().is_ok());
        assert!(sys.posted_interrupts().unwrap_err().contains("kvm_amd.avic=1"));
    }
}
