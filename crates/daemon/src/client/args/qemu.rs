//! QEMU 10 or later.

use super::{Plug, Vm};

pub(super) fn arguments(vm: &Vm) -> Vec<String> {
    let mut options: Vec<(&str, String)> = Vec::new();
    if let Some(mib) = vm.memory_mib {
        options.push(("-m", format!("{mib}M")));
        options.push(("-object", format!("memory-backend-memfd,id=ram,size={mib}M,share=on")));
        options.push(("-machine", "memory-backend=ram".into()));
    }
    let platform = if vm.is_confidential { ",iommu_platform=on,disable-legacy=on" } else { "" };
    let rom = if vm.has_roms { "" } else { ",romfile=" };
    for (number, disk) in vm.disks.iter().enumerate() {
        let id = format!("gangway-disk{number}");
        options.push(("-chardev", chardev(&id, disk)));
        options.push((
            "-device",
            format!("vhost-user-blk-pci,chardev={id},num-queues={}{platform}", disk.queues),
        ));
    }
    for (number, port @ Plug { queues, mac, .. }) in vm.ports.iter().enumerate() {
        let id = format!("gangway-net{number}");
        let mac = mac.map(|mac| format!(",mac={mac}")).unwrap_or_default();
        let multiqueue =
            if *queues > 1 { format!(",mq=on,vectors={}", 2 * queues + 2) } else { String::new() };
        options.push(("-chardev", chardev(&id, port)));
        options.push(("-netdev", format!("vhost-user,id={id},chardev={id},queues={queues}")));
        // Otherwise a guest could switch receive offloads off, and QEMU would not tell the daemon.
        let offloads = "ctrl_guest_offloads=off";
        options.push((
            "-device",
            format!("virtio-net-pci,netdev={id}{mac}{multiqueue},{offloads}{platform}{rom}"),
        ));
    }
    options.into_iter().flat_map(|(flag, value)| [flag.into(), value]).collect()
}

fn chardev(id: &str, plug: &Plug) -> String {
    let role = if plug.vmm_listens { "server=on" } else { "reconnect-ms=100" };
    format!("socket,id={id},path={},{role}", plug.socket.replace(',', ",,"))
}
