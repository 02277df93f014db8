//! A VMM sends any messages, with any files, in any order.

use std::fs::File;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use arbitrary::{Result, Unstructured};
use gangway_blk_backend::Store;
use gangway_session::Device;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::FrontendReq::{self, *};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use crate::{Target, devices, garble, mostly};

const MEMORY_LEN: u64 = 0x4000;
/// VERSION_1 and the protocol features, and with them LOG_ALL, packed rings or EVENT_IDX.
const FEATURES: [u64; 5] =
    [0x1_4000_0000, 0x1_4400_0000, 0x5_4000_0000, 0x5_7400_0000, 0x1_0000_0000];
/// What a disk offers, and what a port does.
const PROTOCOLS: [u64; 2] = [0x922b, 0x802f];

const START: [FrontendReq; 9] = [
    GET_FEATURES,
    SET_PROTOCOL_FEATURES,
    SET_FEATURES,
    SET_MEM_TABLE,
    SET_VRING_NUM,
    SET_VRING_ADDR,
    SET_VRING_CALL,
    SET_VRING_KICK,
    SET_VRING_ENABLE,
];
const LATER: [FrontendReq; 13] = [
    RESET_OWNER,
    SET_VRING_BASE,
    GET_VRING_BASE,
    SET_VRING_ERR,
    SET_LOG_BASE,
    SEND_RARP,
    GET_CONFIG,
    SET_CONFIG,
    GET_INFLIGHT_FD,
    SET_INFLIGHT_FD,
    ADD_MEM_REG,
    REM_MEM_REG,
    SET_BACKEND_REQ_FD,
];

#[derive(Clone, Copy)]
enum Attachment {
    Memory,
    Log,
    Eventfd,
    Socket,
}

pub(crate) fn target() -> Target {
    let mut devices: [Box<dyn Device>; 2] = [
        Box::new(devices::disk(Store::Null { len: 1 << 20 })),
        Box::new(devices::port(None, &devices::switches())),
    ];
    Box::new(move |input| {
        let kind = input.choose_index(devices.len())?;
        let [memory, log] =
            [(); 2].map(|()| File::from(memfd_create("fuzz-vmm", MemfdFlags::CLOEXEC).unwrap()));
        for file in [&memory, &log] {
            let mut start = [0; 128];
            garble(input, &mut start)?;
            file.set_len(MEMORY_LEN).and_then(|()| file.write_all_at(&start, 0)).unwrap();
        }
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let notifier = eventfd(0, EventfdFlags::CLOEXEC).unwrap();
        let files: [OwnedFd; 4] =
            [memory.into(), log.into(), notifier, UnixStream::pair().unwrap().0.into()];

        let mut requests: Vec<u32> = START[..input.int_in_range(0..=18)?.min(START.len())]
            .iter()
            .map(|&it| it.into())
            .collect();
        let likely: Vec<u64> = START.iter().chain(&LATER).map(|&it| u32::from(it).into()).collect();
        for _ in 0..input.int_in_range(0..=30)? {
            requests.push(mostly(input, &likely)? as u32 % 48);
        }
        for request in requests {
            let (body, attachment) = body(request, PROTOCOLS[kind], input)?;
            let body: Vec<u8> = body.iter().flat_map(|word| word.to_ne_bytes()).collect();
            let header =
                [request, *input.choose(&[1, 9])?, body.len() as u32].map(u32::to_ne_bytes);
            let mut message = [header.as_flattened(), &body].concat();
            let mut attached: Vec<_> =
                attachment.map(|it| files[it as usize].as_raw_fd()).into_iter().collect();
            if input.ratio(1, 24)? {
                garble(input, &mut message)?;
                attached.resize(input.int_in_range(0..=3)?, input.choose(&files)?.as_raw_fd());
                message.truncate(mostly(input, &[u64::MAX, 3, 12, 15])?.max(1) as usize);
            }
            ours.send_with_fds(&[&message[..]], &attached).unwrap();
        }
        ours.shutdown(Shutdown::Write).unwrap();
        gangway_session::serve(&theirs, &mut *devices[kind]);
        drop(theirs);

        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("fuzz-vmm"), "the VMM's memory is still mapped");
        // The stream is reset if the session has left messages unread.
        let mut replies = Vec::new();
        let _ = ours.read_to_end(&mut replies);
        Ok(replies.len() > 8 * 20)
    })
}

fn body(
    request: u32,
    protocol: u64,
    input: &mut Unstructured<'_>,
) -> Result<(Vec<u64>, Option<Attachment>)> {
    let queue = *input.choose(&[0, 0, 0, 1])?;
    let mut pick = |likely: &[u64]| {
        if input.ratio(7, 8)? { input.choose(likely).copied() } else { mostly(input, likely) }
    };
    let Ok(request) = FrontendReq::try_from(request) else { return Ok((Vec::new(), None)) };
    Ok(match request {
        SET_FEATURES => (vec![pick(&FEATURES)?], None),
        SET_PROTOCOL_FEATURES => (vec![pick(&[protocol])?], None),
        SET_MEM_TABLE => (
            vec![1, pick(&[0])?, pick(&[MEMORY_LEN])?, pick(&[0])?, pick(&[0])?],
            Some(Attachment::Memory),
        ),
        ADD_MEM_REG | REM_MEM_REG => {
            let start = pick(&[0, MEMORY_LEN, 1 << 40])?;
            (
                vec![0, start, pick(&[MEMORY_LEN, 100])?, start, pick(&[0])?],
                Some(Attachment::Memory),
            )
        }
        SET_VRING_NUM => (vec![queue | pick(&[1, 4, 8, 256])? << 32], None),
        SET_VRING_BASE | GET_VRING_BASE => (vec![queue | pick(&[0, 1, 0x8000])? << 32], None),
        SET_VRING_ENABLE => (vec![queue | pick(&[1, 1, 0])? << 32], None),
        SET_VRING_ADDR => (
            vec![
                queue | pick(&[0, 1])? << 32,
                pick(&[0, 16])?,
                pick(&[0x1000, 0])?,
                pick(&[64, 0])?,
                pick(&[0x1000, u64::MAX])?,
            ],
            None,
        ),
        SET_VRING_KICK | SET_VRING_CALL | SET_VRING_ERR => (vec![queue], Some(Attachment::Eventfd)),
        SET_LOG_BASE => (vec![pick(&[1, 8, MEMORY_LEN])?, pick(&[0, 8])?], Some(Attachment::Log)),
        GET_INFLIGHT_FD | SET_INFLIGHT_FD => {
            let body = vec![
                pick(&[MEMORY_LEN])?,
                pick(&[0, 0, 128])?,
                pick(&[0x8_0001, 0x8_0002, 0x4_0001])?,
            ];
            (body, (request == SET_INFLIGHT_FD).then_some(Attachment::Log))
        }
        // The offset, a length of four, the flags and four bytes.
        GET_CONFIG | SET_CONFIG => (vec![pick(&[0, 32])? | 4 << 32, pick(&[0, 1 << 32])?], None),
        SEND_RARP => (vec![pick(&[2, 0xffff_ffff_ffff])?], None),
        SET_BACKEND_REQ_FD => (Vec::new(), Some(Attachment::Socket)),
        _ => (Vec::new(), None),
    })
}
