//! The elements to merge into a libvirt domain.

use super::{Plug, Vm};

const RECONNECT: &str = "\n      <reconnect enabled='yes' timeout='1'/>\n    ";

pub(super) fn xml(vm: &Vm) -> String {
    let memory = vm.memory_mib.map(|mib| {
        format!(
            "\
<memory unit='MiB'>{mib}</memory>
<memoryBacking>
  <source type='memfd'/>
  <access mode='shared'/>
</memoryBacking>
"
        )
    });
    let devices = devices(vm, |number, _| number);
    format!("{}<devices>\n{devices}</devices>\n", memory.unwrap_or_default())
}

/// We cannot know which targets the domain uses. A disk gets one of three letters, which follows from
/// its name, so that the same text also detaches it.
pub(super) fn lone_device(vm: &Vm) -> String {
    const SHORTER: usize = 26 + 26 * 26;
    let hash = |sum: usize, byte: u8| (sum * 31 + usize::from(byte)) % 26_usize.pow(3);
    devices(vm, |_, disk| SHORTER + disk.name.bytes().fold(0, hash))
}

/// `target` turns a disk's position into the number of its target.
fn devices(vm: &Vm, target: impl Fn(usize, &Plug) -> usize) -> String {
    let rom = if vm.has_roms { "" } else { "\n    <rom enabled='no'/>" };
    let iommu = if vm.is_confidential { " iommu='on'" } else { "" };
    let disks = vm.disks.iter().enumerate().map(|(number, disk)| {
        let (path, queues) = (escape(&disk.socket), disk.queues);
        let letters = letters(target(number, disk));
        format!(
            "  <disk type='vhostuser' device='disk'>
    <driver name='qemu' type='raw' queues='{queues}'{iommu}/>
    <source type='unix' path='{path}'>{RECONNECT}</source>
    <target dev='vd{letters}' bus='virtio'/>
  </disk>
"
        )
    });
    let ports = vm.ports.iter().map(|port| {
        let (path, queues) = (escape(&port.socket), port.queues);
        let mac = port.mac.map(|mac| format!("\n    <mac address='{mac}'/>")).unwrap_or_default();
        let (mode, reconnect) =
            if port.vmm_listens { ("server", "") } else { ("client", RECONNECT) };
        format!(
            "  <interface type='vhostuser'>{mac}
    <source type='unix' path='{path}' mode='{mode}'>{reconnect}</source>
    <model type='virtio'/>
    <driver queues='{queues}'{iommu}/>{rom}
  </interface>
"
        )
    });
    disks.chain(ports).collect()
}

/// a to z, and then aa.
fn letters(number: usize) -> String {
    let last = char::from(b'a' + (number % 26) as u8);
    (number / 26).checked_sub(1).map_or(last.into(), |rest| format!("{}{last}", letters(rest)))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('\'', "&apos;")
}
