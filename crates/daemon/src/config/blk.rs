//! The keys of a disk.

use std::path::PathBuf;
use std::str::FromStr;

use gangway_blk_backend::SERIAL_LEN;

use super::endpoint::{EndpointSpec, MAX_VIRTQUEUES};
use super::spec::{Fields, number_in, on_off, size};

/// With its header and status, such a request fills QEMU's default ring.
const DEFAULT_SEG_MAX: u32 = 126;

#[derive(Clone)]
pub enum StoreSpec {
    Image { path: PathBuf, direct: Option<bool> },
    Null { len: u64 },
}

#[derive(Clone)]
pub struct BlkSpec {
    pub endpoint: EndpointSpec,
    pub store: StoreSpec,
    pub read_only: bool,
    pub queues: u16,
    pub serial: String,
    pub seg_max: u32,
    pub size_max: Option<u32>,
}

impl FromStr for BlkSpec {
    type Err = String;

    fn from_str(spec: &str) -> Result<Self, String> {
        let mut fields: Fields = spec.parse()?;
        let endpoint = EndpointSpec::take(&mut fields)?;
        let path = fields.take("path")?;
        let null = fields.take_with("null", size)?;
        let direct = fields.take_with("direct", on_off)?;
        let read_only = fields.take_with("readonly", on_off)?.unwrap_or(false);
        // QEMU's default is one for each vCPU.
        let queues =
            fields.take_with("queues", number_in(1..=MAX_VIRTQUEUES))?.unwrap_or(MAX_VIRTQUEUES);
        let serial = fields.take_with("serial", |text| match text.len() {
            ..=SERIAL_LEN => Ok(text.to_owned()),
            _ => Err(format!("expected at most {SERIAL_LEN} bytes")),
        })?;
        let seg_max = fields.take_with("seg-max", number_in(1..=1024))?.unwrap_or(DEFAULT_SEG_MAX);
        let size_max = fields.take_with("size-max", |text| match size(text)? {
            ..4096 => Err("expected at least 4K"),
            // libblkio multiplies the two into an `i32`.
            bytes if bytes > i32::MAX as u64 / u64::from(seg_max) => {
                Err("times seg-max, it must stay under 2G")
            }
            bytes => Ok(bytes as u32),
        })?;
        fields.finish()?;

        let endpoint = endpoint?;
        let store = match (path, null) {
            (Some(path), None) => StoreSpec::Image { path, direct },
            (None, Some(len)) if direct.is_none() => StoreSpec::Null { len },
            (None, Some(_)) => return Err("direct= goes with path=, not null=".into()),
            _ => return Err("give either path= or null=".into()),
        };
        let serial = serial.unwrap_or_else(|| endpoint.name.clone());
        Ok(Self { endpoint, store, read_only, queues, serial, seg_max, size_max })
    }
}
