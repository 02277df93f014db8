//! A guest sends any frames with any offloads, to ports that merge, cut up and untag them. Or it
//! sends them from behind an address filter.

use arbitrary::{Result, Unstructured};
use gangway_rig::forgeries::{OWN_IPS, attempt, offence};
use gangway_rig::frames::{Flow, tagged};
use gangway_rig::nic::{Header, OFFLOADS, PLAIN};
use virtio_bindings::virtio_net::{VIRTIO_NET_F_HOST_ECN, VIRTIO_NET_F_HOST_USO};

use crate::{Target, devices, garble, mostly};

const VLAN: u16 = 5;

pub(crate) fn target() -> Target {
    let (mut open, mut filtered) = (open_ports(), filtered_port());
    Box::new(move |input| if input.arbitrary()? { open(input) } else { filtered(input) })
}

fn filtered_port() -> Target {
    let switches = devices::switches();
    let mut sender = devices::nic(devices::filtered_port(None, &OWN_IPS, &switches), OFFLOADS);
    let mut receiver = devices::nic(devices::port(None, &switches), PLAIN);
    Box::new(move |input| {
        let mut dice = |below| input.choose_index(below).unwrap_or(0);
        let (mut header, first) = attempt(&mut dice);
        // Those that follow one with the same Ethernet header take other paths.
        let mut frames = vec![first, attempt(&mut dice).1, attempt(&mut dice).1];
        frames.iter_mut().try_for_each(|frame| garble(input, &mut frame[12..]))?;
        if input.ratio(1, 8)? {
            header = garble_header(header, input)?;
        }
        sender.send_all(header, &frames);
        let received: Vec<_> = std::iter::from_fn(|| receiver.try_receive()).collect();
        received.iter().for_each(|frame| assert_eq!(offence(frame), None, "{frame:x?}"));
        Ok(!received.is_empty())
    })
}

fn open_ports() -> Target {
    let switches = devices::switches();
    let sends_anything = [OFFLOADS, &[VIRTIO_NET_F_HOST_ECN, VIRTIO_NET_F_HOST_USO]].concat();
    let [mut sender, mut plain, mut merging, mut access] =
        [(None, &sends_anything[..]), (None, PLAIN), (None, OFFLOADS), (Some(VLAN), OFFLOADS)]
            .map(|(vlan, features)| devices::nic(devices::port(vlan, &switches), features));
    Box::new(move |input| {
        let flow = Flow { ipv6: input.arbitrary()?, port: input.int_in_range(0..=3)? };
        let (is_tagged, count) = (input.ratio(1, 4)?, *input.choose(&[1, 1, 3, 40])?);
        let mut header = match count {
            1 if input.arbitrary()? => Header::default(),
            1 => Header::partial(flow),
            _ => Header::large(flow),
        };
        let is_finished = header == Header::default();
        header.checksum_start += if is_tagged && !is_finished { 4 } else { 0 };
        if input.ratio(1, 3)? {
            header = garble_header(header, input)?;
        }
        let mut frames = Vec::new();
        for _ in 0..input.int_in_range(1..=if count == 1 { 12 } else { 2 })? {
            let position =
                if input.ratio(7, 8)? { frames.len() as u8 } else { input.int_in_range(0..=12)? };
            let frame = match is_finished {
                true => flow.frame(position.into(), count),
                false => flow.partial_frame(position.into(), count),
            };
            let mut frame = if is_tagged { tagged(VLAN, &frame) } else { frame };
            garble(input, &mut frame)?;
            if input.ratio(1, 16)? {
                frame.truncate(input.int_in_range(0..=200)?);
            }
            frames.push(frame);
        }
        sender.send_all(header, &frames);

        let mut delivered = false;
        while let Some((header, frame)) = plain.try_receive_with_header() {
            assert!(header == Header::default() && frame.len() >= 14, "{header:?}");
            delivered = true;
        }
        for nic in [&mut merging, &mut access, &mut sender] {
            while let Some((header, frame)) = nic.try_receive_with_header() {
                let field_end =
                    usize::from(header.checksum_start) + usize::from(header.checksum_offset) + 2;
                assert!(header.flags & 1 == 0 || field_end <= frame.len(), "{header:?}");
                assert!(
                    header.gso_type == 0
                        || [1, 4].contains(&header.gso_type) && header.gso_size > 0,
                    "{header:?}"
                );
            }
        }
        Ok(delivered)
    })
}

fn garble_header(header: Header, input: &mut Unstructured<'_>) -> Result<Header> {
    let mut near = |value: u16, others: &[u64]| {
        Ok(if input.ratio(2, 3)? { value } else { mostly(input, others)? as u16 })
    };
    Ok(Header {
        flags: near(header.flags.into(), &[0, 1, 2, 3])? as u8,
        gso_type: near(header.gso_type.into(), &[0, 1, 3, 4, 5, 0x81, 0x84])? as u8,
        header_len: near(header.header_len, &[0, 14, 0xffff])?,
        gso_size: near(header.gso_size, &[0, 1, 32, 0xffff])?,
        checksum_start: near(header.checksum_start, &[0, 13, 14, 34, 54, 127, 0xffff])?,
        checksum_offset: near(header.checksum_offset, &[0, 6, 16, 0xffff])?,
    })
}
