//! Opens a qcow2 image with the backing files that the operator allows, and serves the calls that need
//! its metadata.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gangway_poll::{Call, Memory, Proxy};
use gangway_qcow2::{Aligned, Chain, Layer, Medium, Zeroing};
use gangway_vring::Lease;
use rustix::fs::{FallocateFlags, Mode, OFlags};
use rustix::io::Errno;

use super::error::Cause;
use super::file::{Access, ImageFile, path_of};

const MAX_BACKING_FILES: usize = 16;

pub(crate) struct Qcow2 {
    pub(crate) chain: Chain,
    /// From the top down, so the first is the chain's layer 1.
    pub(crate) backing_files: Vec<Arc<ImageFile>>,
    /// The first one's full path, if the image gives only a relative one.
    pub(crate) relative_backing: Option<PathBuf>,
}

/// How to open one.
pub(super) struct Terms<'a> {
    pub(super) allowed: &'a [PathBuf],
    pub(super) access: Access,
    /// Nobody else is writing it.
    pub(super) is_ours: bool,
}

impl Qcow2 {
    pub(super) fn open(
        path: &Path,
        file: &Arc<ImageFile>,
        terms: &Terms<'_>,
    ) -> Result<Self, Cause> {
        let top =
            Layer::open(file.clone(), !terms.access.read_only).map_err(|it| Cause::of(it, path))?;
        // A write to part of a block could undo one to another cluster.
        if !terms.access.read_only
            && file.geometry.coarse_block_len().is_some_and(|len| len > top.cluster_len())
        {
            return Err(Cause::NoDirect);
        }
        let is_relative = top.backing().is_some_and(|backing| backing.name.is_relative());
        let (mut layers, mut base, mut backing_files) = (vec![top], None, Vec::new());
        let (mut upper, mut first) = (path.to_owned(), None);
        while let Some(backing) =
            layers.last().and_then(Layer::backing).filter(|_| base.is_none()).cloned()
        {
            if backing_files.len() == MAX_BACKING_FILES {
                return Err(Cause::LongChain(MAX_BACKING_FILES));
            }
            upper.set_file_name("");
            upper.push(backing.name);
            let blame = |cause| Cause::Backing(upper.clone(), Box::new(cause));
            let (file, real_path) = open_backing(&upper, terms).map_err(blame)?;
            if backing.is_qcow2 {
                let layer = Layer::open(file.clone(), false);
                layers.push(layer.map_err(|refusal| blame(Cause::of(refusal, &real_path)))?);
            } else {
                base = Some(file.clone() as Arc<dyn Medium>);
            }
            first.get_or_insert(real_path);
            backing_files.push(file);
        }
        let chain = Chain::new(layers, base, terms.is_ours).map_err(|it| Cause::of(it, path))?;
        Ok(Self { chain, backing_files, relative_backing: first.filter(|_| is_relative) })
    }
}

/// The image has named this path. Nothing is opened until it is known where that leads.
fn open_backing(path: &Path, terms: &Terms<'_>) -> Result<(Arc<ImageFile>, PathBuf), Cause> {
    if terms.allowed.is_empty() {
        return Err(Cause::NotAllowed);
    }
    let pin = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .map_err(io::Error::from)?;
    let real_path = path_of(&pin).read_link()?;
    let covers =
        |allowed: &PathBuf| allowed.canonicalize().is_ok_and(|it| real_path.starts_with(it));
    if !terms.allowed.iter().any(covers) {
        return Err(Cause::NotAllowed);
    }
    // `direct=on` is a wish about the image's own store.
    let direct = terms.access.direct.filter(|&direct| !direct);
    let file = ImageFile::open(&path_of(&pin), Access { read_only: true, direct, ..terms.access })?;
    Ok((Arc::new(file.locked()?), real_path))
}

impl Proxy for Qcow2 {
    fn call(&self, call: Call, guest: &Lease) -> Result<usize, Errno> {
        let zero = |offset, len, how| self.chain.zero(offset..offset + len, how).map(|()| 0);
        let outcome = match call {
            Call::Read { offset, into: Memory::Guest { limit } } => {
                let mut bytes = Aligned::new(limit);
                self.chain.read(offset, &mut bytes).map(|()| guest.bytes().write(&bytes))
            }
            Call::Write { offset, from: Memory::Guest { limit } } => {
                let mut bytes = Aligned::new(limit);
                if guest.bytes().read(&mut bytes) < limit || guest.is_void() {
                    return Err(Errno::FAULT);
                }
                self.chain.write(offset, &bytes).map(|()| limit)
            }
            Call::Allocate { offset, len, mode } if mode.contains(FallocateFlags::PUNCH_HOLE) => {
                zero(offset, len, Zeroing::Unmap)
            }
            Call::Allocate { offset, len, .. } => zero(offset, len, Zeroing::Keep),
            Call::Discard { offset, len } => zero(offset, len, Zeroing::Discard),
            Call::Read { .. } | Call::Write { .. } | Call::Sync => return Err(Errno::IO),
        };
        outcome.map_err(|error| match error.kind() {
            ErrorKind::StorageFull => Errno::NOSPC,
            ErrorKind::InvalidData => Errno::UCLEAN,
            _ => Errno::from_io_error(&error).unwrap_or(Errno::IO),
        })
    }
}

/// Stands for a part of a disk that has no data. It never waits.
pub(crate) struct Zeroes;

impl Proxy for Zeroes {
    fn call(&self, call: Call, guest: &Lease) -> Result<usize, Errno> {
        const PAGE: [u8; 4096] = [0; 4096];
        let Call::Read { into: Memory::Guest { limit }, .. } = call else { return Ok(0) };
        let mut room = guest.bytes().truncated(limit);
        Ok((0..limit.div_ceil(PAGE.len())).map(|_| room.write(&PAGE)).sum())
    }
}
