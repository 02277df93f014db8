//! An image's first cluster.

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::Remedy::{
    Convert, Decrypt, DeleteBitmaps, DeleteSnapshots, NameBackingFormat, Repair,
};
use crate::error::{Refusal, require};
use crate::medium::{Medium, write_words};

/// For the first-level table, and for that of the reference counts.
pub(crate) const MAX_TABLE_LEN: u64 = 4 << 20;
const MAGIC: u64 = 0x5146_49fb;
const MAX_NAME_LEN: u64 = 1023;
const BACKING_FORMAT: u64 = 0xe279_2aca;

/// Where the fields are.
mod at {
    use std::ops::Range;

    pub const MAGIC: Range<usize> = 0..4;
    pub const VERSION: Range<usize> = 4..8;
    pub const BACKING_OFFSET: Range<usize> = 8..16;
    pub const BACKING_LEN: Range<usize> = 16..20;
    pub const CLUSTER_BITS: Range<usize> = 20..24;
    pub const SIZE: Range<usize> = 24..32;
    pub const CIPHER: Range<usize> = 32..36;
    pub const L1_COUNT: Range<usize> = 36..40;
    pub const L1_OFFSET: Range<usize> = 40..48;
    pub const COUNTS_OFFSET: Range<usize> = 48..56;
    pub const COUNTS_CLUSTERS: Range<usize> = 56..60;
    pub const SNAPSHOTS: Range<usize> = 60..64;
    /// The rest are in version 3 only.
    pub const INCOMPATIBLE: Range<usize> = 72..80;
    pub const COMPATIBLE: Range<usize> = 80..88;
    pub const AUTOCLEAR: Range<usize> = 88..96;
    pub const COUNT_ORDER: Range<usize> = 96..100;
    pub const HEADER_LEN: Range<usize> = 100..104;
}

/// Bits of the three fields of features.
mod feature {
    pub const DIRTY: u64 = 1;
    pub const CORRUPT: u64 = 2;
    pub const DATA_FILE: u64 = 4;
    pub const ZSTD: u64 = 8;
    pub const EXTENDED_L2: u64 = 16;
    /// Compatible.
    pub const LAZY_COUNTS: u64 = 1;
    /// Cleared by a writer that does not know it.
    pub const BITMAPS: u64 = 1;
}

#[derive(Clone)]
pub struct Backing {
    /// A relative one starts at the image's directory.
    pub name: PathBuf,
    /// Otherwise it is raw.
    pub is_qcow2: bool,
}

pub(crate) struct Header {
    pub(crate) cluster_bits: u32,
    /// At the start.
    pub(crate) size: u64,
    pub(crate) has_zero_flag: bool,
    pub(crate) l1: Range<u64>,
    pub(crate) counts: Range<u64>,
    /// A reference count has two to the power of this many bits.
    pub(crate) count_order: u32,
    pub(crate) backing: Option<Backing>,
}

/// Zero for a field that lies outside `bytes`.
fn field(bytes: &[u8], at: Range<usize>) -> u64 {
    bytes.get(at).unwrap_or_default().iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}

impl Header {
    pub(crate) fn read(medium: &dyn Medium, is_writable: bool) -> Result<Self, Refusal> {
        let mut first = vec![0; 512];
        medium.read(0, &mut first)?;
        if field(&first, at::MAGIC) != MAGIC {
            return Err(Refusal::NotQcow2);
        }
        let (version, bits) = (field(&first, at::VERSION), field(&first, at::CLUSTER_BITS));
        require(matches!(version, 2 | 3), "its version is not 2 or 3", Convert)?;
        require((9..=21).contains(&bits), "its cluster size is damaged", Repair)?;
        first.resize(1 << bits, 0);
        medium.read(512, &mut first[512..])?;

        let len = if version == 2 { 72 } else { field(&first, at::HEADER_LEN) };
        let is_sound = version == 2 || len.is_multiple_of(8) && (104..=1 << bits).contains(&len);
        require(is_sound, "its header's length is damaged", Repair)?;
        let get = |at| field(&first[..len as usize], at);
        vet_features(&get, is_writable)?;
        let table = |offset: u64, len: u64| {
            require(
                len <= MAX_TABLE_LEN,
                "a table is too large, for its clusters are too small",
                Convert,
            )?;
            let is_sound =
                offset >> 56 == 0 && offset.is_multiple_of(1 << bits) && offset > 0 && len > 0;
            require(is_sound, "the place of a table is damaged", Repair)
                .map(|()| offset..offset + len)
        };
        let header = Self {
            cluster_bits: bits as u32,
            size: get(at::SIZE),
            has_zero_flag: version == 3,
            l1: table(get(at::L1_OFFSET), 8 * get(at::L1_COUNT))?,
            counts: table(get(at::COUNTS_OFFSET), get(at::COUNTS_CLUSTERS) << bits)?,
            count_order: if version == 2 { 4 } else { get(at::COUNT_ORDER) as u32 },
            backing: read_backing(&first, len as usize)?,
        };
        require(header.count_order <= 6, "the width of its reference counts is damaged", Repair)?;
        let is_covered = header.size.div_ceil(header.table_span()) <= get(at::L1_COUNT);
        require(is_covered, "its size is more than its table covers", Repair).map(|()| header)
    }

    #[inline]
    pub(crate) fn cluster_len(&self) -> u64 {
        1 << self.cluster_bits
    }

    /// The bytes of the disk that one second-level table maps.
    #[inline]
    pub(crate) fn table_span(&self) -> u64 {
        1 << (2 * self.cluster_bits - 3)
    }
}

fn vet_features(get: &dyn Fn(Range<usize>) -> u64, is_writable: bool) -> Result<(), Refusal> {
    let [incompatible, compatible, autoclear] =
        [at::INCOMPATIBLE, at::COMPATIBLE, at::AUTOCLEAR].map(get);
    let unknown = compatible & !feature::LAZY_COUNTS | autoclear & !feature::BITMAPS;
    let if_written = |value| if is_writable { value } else { 0 };
    let obstacles = [
        (get(at::CIPHER), "it is encrypted", Decrypt),
        (incompatible & feature::CORRUPT, "it is marked as corrupt", Repair),
        (incompatible & feature::DIRTY, "it is marked as dirty", Repair),
        (incompatible & feature::DATA_FILE, "it has an external data file", Convert),
        (incompatible & feature::ZSTD, "it is compressed with zstd", Convert),
        (incompatible & feature::EXTENDED_L2, "it has extended L2 entries", Convert),
        (incompatible | unknown, "it has an unknown feature", Convert),
        (if_written(get(at::SNAPSHOTS)), "it has internal snapshots", DeleteSnapshots),
        (if_written(autoclear & feature::BITMAPS), "it has bitmaps", DeleteBitmaps),
    ];
    obstacles.into_iter().try_for_each(|(bits, cause, remedy)| require(bits == 0, cause, remedy))
}

fn read_backing(cluster: &[u8], header_len: usize) -> Result<Option<Backing>, Refusal> {
    let [offset, len] = [at::BACKING_OFFSET, at::BACKING_LEN].map(|at| field(cluster, at));
    if offset == 0 || len == 0 {
        return Ok(None);
    }
    let place = offset as usize..offset.saturating_add(len) as usize;
    let name = cluster.get(place).filter(|_| len <= MAX_NAME_LEN && offset >= header_len as u64);
    let name = name.ok_or(Refusal::Unserved("its backing file's name is damaged", Repair))?;

    let (mut rest, mut format) = (&cluster[header_len..offset as usize], None);
    while let (kind @ 1.., len) = (field(rest, 0..4), field(rest, 4..8) as usize) {
        let data =
            rest.get(8..8 + len).ok_or(Refusal::Unserved("its header is damaged", Repair))?;
        format = format.or((kind == BACKING_FORMAT).then_some(data));
        rest = rest.get(8 + len.next_multiple_of(8)..).unwrap_or_default();
    }
    require(format.is_some(), "it does not say its backing file's format", NameBackingFormat)?;
    let is_qcow2 = format == Some(b"qcow2");
    let is_known = is_qcow2 || format == Some(b"raw");
    require(is_known, "its backing file is neither raw nor qcow2", Convert)?;
    Ok(Some(Backing { name: OsStr::from_bytes(name).into(), is_qcow2 }))
}

/// The fields must follow each other. They lie in one sector, and so change together.
fn write_fields(medium: &dyn Medium, fields: &[(Range<usize>, u64)]) -> io::Result<()> {
    let encode = |(at, value): &(Range<usize>, u64)| value.to_be_bytes()[8 - at.len()..].to_vec();
    medium.write(fields[0].0.start as u64, &fields.iter().flat_map(encode).collect::<Vec<u8>>())
}

pub(crate) fn write_size(medium: &dyn Medium, size: u64) -> io::Result<()> {
    write_fields(medium, &[(at::SIZE, size)])
}

pub(crate) fn write_l1_place(medium: &dyn Medium, offset: u64, count: u64) -> io::Result<()> {
    write_fields(medium, &[(at::L1_COUNT, count), (at::L1_OFFSET, offset)])
}

pub(crate) fn write_counts_place(
    medium: &dyn Medium,
    offset: u64,
    clusters: u64,
) -> io::Result<()> {
    write_fields(medium, &[(at::COUNTS_OFFSET, offset), (at::COUNTS_CLUSTERS, clusters)])
}

/// Makes an image of version 3, with clusters of 64 KiB, in an empty file. It does not sync.
pub fn create(medium: &dyn Medium, size: u64) -> io::Result<()> {
    const BITS: u64 = 16;
    let [counts, block, l1] = [1, 2, 3].map(|cluster| cluster << BITS);
    let l1_count = size.div_ceil(1 << (2 * BITS - 3));
    if 8 * l1_count > MAX_TABLE_LEN {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let clusters = (l1 + 8 * l1_count).div_ceil(1 << BITS);
    medium.grow(clusters << BITS)?;
    write_words(medium, counts, &[block])?;
    medium.write(block, &1_u16.to_be_bytes().repeat(clusters as usize))?;
    write_l1_place(medium, l1, l1_count)?;
    write_counts_place(medium, counts, 1)?;
    write_fields(medium, &[(at::COUNT_ORDER, 4), (at::HEADER_LEN, at::HEADER_LEN.end as u64)])?;
    write_fields(medium, &[(at::CLUSTER_BITS, BITS), (at::SIZE, size)])?;
    write_fields(medium, &[(at::MAGIC, MAGIC), (at::VERSION, 3)])
}

/// For an image that has a backing file, and that nobody is using. It does not sync.
pub fn set_backing_name(medium: &dyn Medium, name: &Path) -> io::Result<()> {
    let (mut first, name) = ([0; 512], name.as_os_str().as_bytes());
    medium.read(0, &mut first)?;
    let (offset, len) = (field(&first, at::BACKING_OFFSET), name.len() as u64);
    let cluster_len = 1 << field(&first, at::CLUSTER_BITS).min(21);
    if offset == 0 || len > MAX_NAME_LEN || offset.saturating_add(len) > cluster_len {
        return Err(io::Error::other("its backing file's full path does not fit into its header"));
    }
    medium.write(offset, name)?;
    write_fields(medium, &[(at::BACKING_LEN, len)])
}
