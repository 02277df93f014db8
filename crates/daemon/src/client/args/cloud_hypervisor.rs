//! cloud-hypervisor, whose devices need nothing more for a confidential guest.

use anyhow::ensure;

use super::{Plug, Vm};

pub(super) fn arguments(vm: &Vm) -> anyhow::Result<Vec<String>> {
    let mut words = Vec::new();
    if let Some(mib) = vm.memory_mib {
        words.extend(["--memory".into(), format!("size={mib}M,shared=on")]);
    }
    // One flag takes all devices of its kind.
    words.extend(vm.disks.first().map(|_| "--disk".into()));
    for disk in &vm.disks {
        words.push(format!("{},num_queues={}", connection(disk)?, disk.queues));
    }
    words.extend(vm.ports.first().map(|_| "--net".into()));
    for port in &vm.ports {
        let mac = port.mac.map(|mac| format!(",mac={mac}")).unwrap_or_default();
        let role = if port.vmm_listens { ",vhost_mode=server" } else { "" };
        words.push(format!("{},num_queues={}{mac}{role}", connection(port)?, 2 * port.queues));
    }
    Ok(words)
}

fn connection(Plug { socket, name, .. }: &Plug) -> anyhow::Result<String> {
    ensure!(
        !socket.contains('"'),
        "cloud-hypervisor cannot take the quote in the socket of {name}"
    );
    let quote = if socket.contains([',', '[', ']']) { "\"" } else { "" };
    Ok(format!("vhost_user=on,socket={quote}{socket}{quote}"))
}
