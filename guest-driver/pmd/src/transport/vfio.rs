//! Opens a PCI device through `vfio-shpool`, which lends it memory from the kernel's shared pool.
//!
//! The kernel resets the device and zeroes the memory once the file is closed, however that comes about.

use std::ffi::{CString, c_ulong};
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_NOIOMMU_IOMMU, VFIO_PCI_NUM_REGIONS, VFIO_TYPE, vfio_region_info,
};
use vm_memory::{FileOffset, MmapRegion};

use super::pci::Registers;
use crate::memory::{PIECE_LEN, SharedMemory};

/// Counted from `VFIO_BASE`.
const SET_IOMMU: u32 = 2;
const GROUP_SET_CONTAINER: u32 = 4;
const GROUP_GET_DEVICE_FD: u32 = 6;
const DEVICE_GET_REGION_INFO: u32 = 8;
const POOL_REGION: u32 = VFIO_PCI_NUM_REGIONS;

/// Registers are reached with system calls, since a confidential guest has no MMIO in user space.
pub(super) struct Vfio {
    /// It keeps its group and its container alive.
    device: Arc<File>,
}

pub(super) fn open(name: &str, len: usize) -> io::Result<(Vfio, SharedMemory)> {
    let explain = |advice: &'static str| {
        move |error: io::Error| io::Error::new(error.kind(), format!("{name}: {advice}: {error}"))
    };
    let link = |to: &str| {
        let target = fs::read_link(format!("/sys/bus/pci/devices/{name}/{to}"))?;
        Ok(target.file_name().unwrap_or_default().to_string_lossy().into_owned())
    };
    let group = link("driver")
        .and_then(|driver| match driver.as_str() {
            "vfio-shpool" => link("iommu_group"),
            _ => Err(io::Error::other(format!("{driver} has it"))),
        })
        .map_err(explain("it must be bound to vfio-shpool"))?;
    let vfio = open_device(name, &group)
        .map(|device| Vfio { device: device.into() })
        .map_err(explain("it must be unused, and opening it takes CAP_SYS_RAWIO"))?;
    let memory = vfio.map_pool(len).map_err(explain("the shared pool must have room"))?;
    Ok((vfio, memory))
}

#[allow(unsafe_code)]
fn open_device(name: &str, group: &str) -> io::Result<File> {
    let open =
        |file: &str| File::options().read(true).write(true).open(format!("/dev/vfio/{file}"));
    let (container, group) = (open("vfio")?, open(&format!("noiommu-{group}"))?);
    let (container_fd, name) = (container.as_raw_fd(), CString::new(name)?);
    // SAFETY: these read one `int`, nothing, and a string. The last returns a file that nobody owns.
    unsafe {
        control(&group, GROUP_SET_CONTAINER, &raw const container_fd as c_ulong)?;
        control(&container, SET_IOMMU, VFIO_NOIOMMU_IOMMU.into())?;
        control(&group, GROUP_GET_DEVICE_FD, name.as_ptr() as c_ulong)
            .map(|fd| File::from_raw_fd(fd))
    }
}

/// # Safety
///
/// `argument` is what the request takes.
#[allow(unsafe_code)]
unsafe fn control(file: &File, request: u32, argument: c_ulong) -> io::Result<i32> {
    let request = u32::from(VFIO_TYPE) << 8 | (VFIO_BASE + request);
    // SAFETY: as the caller promises.
    match unsafe { vmm_sys_util::ioctl::ioctl_with_val(file, request.into(), argument) } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

impl Vfio {
    fn map_pool(&self, len: usize) -> io::Result<SharedMemory> {
        let start = self.locate(POOL_REGION)?;
        let mapping =
            MmapRegion::from_file(FileOffset::from_arc(Arc::clone(&self.device), start), len);
        let mapping = mapping.map_err(io::Error::other)?;
        let mut addresses = vec![[0; 8]; len / PIECE_LEN];
        self.read(start, addresses.as_flattened_mut())?;
        Ok(SharedMemory::of(mapping, addresses.into_iter().map(u64::from_ne_bytes).collect()))
    }
}

impl Registers for Vfio {
    #[allow(unsafe_code)]
    fn locate(&self, index: u32) -> io::Result<u64> {
        let argsz = size_of::<vfio_region_info>() as u32;
        let mut info = vfio_region_info { argsz, index, ..Default::default() };
        // SAFETY: the kernel writes at most `argsz` bytes.
        unsafe { control(&self.device, DEVICE_GET_REGION_INFO, &raw mut info as c_ulong) }?;
        Ok(info.offset)
    }

    fn read(&self, place: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.device.read_exact_at(bytes, place)
    }

    fn write(&self, place: u64, bytes: &[u8]) -> io::Result<()> {
        self.device.write_all_at(bytes, place)
    }
}
