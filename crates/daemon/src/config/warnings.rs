//! What a configuration may have, but seldom means.

use std::collections::HashMap;

use gangway_blk_backend::SERIAL_LEN;
use gangway_net_backend::Attachment;

use super::{Device, Kind, Spec};

/// Each with the name of its device.
pub fn warnings<'a>(devices: impl Iterator<Item = &'a Device> + Clone) -> Vec<(&'a str, String)> {
    let mut port_counts: HashMap<&str, usize> = HashMap::new();
    let mut disks: HashMap<&[u8], Vec<&str>> = HashMap::new();
    for device in devices.clone() {
        switch(device).into_iter().for_each(|it| *port_counts.entry(it).or_default() += 1);
        serial(device).into_iter().for_each(|it| disks.entry(it).or_default().push(device.name()));
    }
    let of_port = |device: &Device| {
        let switch = switch(device)?;
        let can_pose = device.kind == Kind::Net && device.port()?.macs.is_empty();
        match port_counts[switch] {
            1 => Some(format!("is the only port of the switch {switch}, so it reaches nothing")),
            _ => can_pose.then(|| {
                format!(
                    "shares the switch {switch} and has no mac=, so it can pose as other stations"
                )
            }),
        }
    };
    let of_disk = |device: &Device| {
        let serial = serial(device).filter(|_| !device.keys.contains_key("serial"))?;
        let twin = disks[serial].iter().find(|&&other| other != device.name())?;
        Some(format!(
            "has the same serial number as {twin}, since that is the first {SERIAL_LEN} bytes of \
             its name; if one guest has both, set serial="
        ))
    };
    devices.filter_map(|it| Some((it.name(), of_port(it).or_else(|| of_disk(it))?))).collect()
}

fn switch(device: &Device) -> Option<&str> {
    match &device.port()?.attachment {
        Attachment::Switch(name) => Some(name),
        Attachment::Wire(_) => None,
    }
}

fn serial(device: &Device) -> Option<&[u8]> {
    let Spec::Blk(disk) = &device.spec else { return None };
    disk.options.serial.as_bytes().chunks(SERIAL_LEN).next()
}
