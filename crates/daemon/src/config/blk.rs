//! The keys of a disk.

use std::path::PathBuf;

use gangway_blk_backend::{BlkOptions, DiskId, Format, ImageOptions, OnFull, SERIAL_LEN};

use super::endpoint::{EndpointSpec, MAX_VIRTQUEUES};
use super::fields::Fields;
use super::values::{byte_rate, count, number_in, on_off, size};

/// With its header and status, such a request fills QEMU's default ring.
const DEFAULT_SEG_MAX: u32 = 126;
pub(super) const MAX_PATHS: usize = 16;

#[derive(Clone)]
pub enum StoreSpec {
    Image { path: PathBuf, options: ImageOptions },
    Null { len: u64 },
}

#[derive(Clone)]
pub struct BlkSpec {
    pub endpoint: EndpointSpec,
    pub store: StoreSpec,
    pub options: BlkOptions,
    /// `None` leaves it to the setting. Either replaces the one in `options`.
    pub on_full: Option<OnFull>,
    pub resumes: Option<DiskId>,
}

impl BlkSpec {
    pub(super) fn take(fields: &mut Fields) -> Result<Self, String> {
        let endpoint = EndpointSpec::take(fields)?;
        let path = fields.take("path")?;
        let null = fields.take_with("null", size)?;
        let direct = fields.take_with("direct", on_off)?;
        let lock = fields.take_with("lock", on_off)?;
        let format = fields.take_with("format", |text| match text {
            "raw" => Ok(Format::Raw),
            "qcow2" => Ok(Format::Qcow2),
            _ => Err("expected raw or qcow2"),
        })?;
        let backing = fields.take_up_to(MAX_PATHS, "backing", str::parse)?;
        // `gangway move` sets these.
        fields.take_up_to(MAX_PATHS, "moved-from", str::parse::<PathBuf>)?;
        fields.take::<PathBuf>("moving-to")?;
        let name = endpoint.as_ref().map_or("", |endpoint| &endpoint.name);
        let options = take_options(fields, name)?;
        let (on_full, resumes) = (fields.take_with("on-full", on_full)?, fields.take("resumes")?);
        fields.finish()?;

        let endpoint = endpoint?;
        let BlkOptions { read_only, block_len, .. } = options;
        let store = match (path, null) {
            _ if !backing.is_empty() && format != Some(Format::Qcow2) => {
                return Err("backing= goes with format=qcow2".into());
            }
            _ if format == Some(Format::Qcow2) && lock == Some(false) && !read_only => {
                return Err(
                    "two writers would ruin a qcow2 image, so lock=off takes readonly=on".into()
                );
            }
            (Some(path), None) => {
                let (lock, is_incoming) = (lock.unwrap_or(true), endpoint.is_incoming);
                let options = ImageOptions {
                    direct,
                    read_only,
                    lock,
                    is_incoming,
                    format,
                    backing,
                    block_len,
                };
                StoreSpec::Image { path, options }
            }
            (None, Some(_)) if direct.or(lock).is_some() || format.is_some() => {
                return Err("direct=, lock= and format= go with path=, not null=".into());
            }
            (None, Some(len)) if len < block_len.into() => {
                return Err("null= is smaller than block-size=".into());
            }
            (None, Some(len)) => StoreSpec::Null { len },
            _ => return Err("give either path= or null=".into()),
        };
        Ok(Self { endpoint, store, options, on_full, resumes })
    }
}

pub(super) fn on_full(text: &str) -> Result<OnFull, &'static str> {
    match text {
        "wait" => Ok(OnFull::Wait),
        "fail" => Ok(OnFull::Fail),
        _ => Err("expected wait or fail"),
    }
}

fn take_options(fields: &mut Fields, name: &str) -> Result<BlkOptions, String> {
    let serial = fields.take_with("serial", |text| match text.len() {
        ..=SERIAL_LEN => Ok(text.to_owned()),
        _ => Err(format!("expected at most {SERIAL_LEN} bytes")),
    })?;
    let block_len = fields.take_with("block-size", |text| match size(text) {
        Ok(len @ (512 | 1024 | 2048 | 4096)) => Ok(len as u32),
        _ => Err("expected 512, 1K, 2K or 4K"),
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
    Ok(BlkOptions {
        serial: serial.unwrap_or_else(|| name.to_owned()),
        read_only: fields.take_with("readonly", on_off)?.unwrap_or(false),
        discard: fields.take_with("discard", on_off)?.unwrap_or(true),
        on_full: OnFull::Fail,
        block_len: block_len.unwrap_or(512),
        // QEMU's default is one for each vCPU.
        queues: fields
            .take_with("queues", number_in(1..=MAX_VIRTQUEUES))?
            .unwrap_or(MAX_VIRTQUEUES),
        seg_max,
        size_max,
        iops: fields.take_limit("iops", count)?,
        bandwidth: fields.take_limit("bandwidth", byte_rate)?,
    })
}
