//! virtio over PCI (virtio 1.2, section 4.1). Every register's value comes from the host.

use std::io;

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_ACKNOWLEDGE, VIRTIO_CONFIG_S_DRIVER, VIRTIO_CONFIG_S_DRIVER_OK,
    VIRTIO_CONFIG_S_FEATURES_OK,
};

use super::{Device, Transport, Wishes, wait};
use crate::memory::SharedMemory;
use crate::ring::Ring;
use crate::{Error, Result};

/// A register's offset and width.
type Field = (u32, usize);

/// In PCI's own configuration space, which is this region.
const CONFIG_REGION: u32 = 7;
const DEVICE_ID: Field = (2, 2);
const COMMAND: Field = (4, 2);
const SUBSYSTEM_ID: Field = (0x2e, 2);
const FIRST_CAPABILITY: Field = (0x34, 1);
/// Memory decoding and bus mastering on, and the interrupt pin off.
const COMMAND_BITS: u32 = 1 << 1 | 1 << 2 | 1 << 10;
const VENDOR_CAPABILITY: u32 = 9;
/// As many as fit, so that a list which loops ends.
const MAX_CAPABILITIES: usize = 48;
const FIRST_MODERN_ID: u32 = 0x1040;

/// In the common configuration.
const OFFERED_HALF: Field = (0, 4);
const OFFERED_FEATURES: Field = (4, 4);
const CHOSEN_HALF: Field = (8, 4);
const CHOSEN_FEATURES: Field = (12, 4);
const QUEUE_COUNT: Field = (18, 2);
const STATUS: Field = (20, 1);
const QUEUE: Field = (22, 2);
const QUEUE_SIZE: Field = (24, 2);
const QUEUE_ENABLE: Field = (28, 2);
const QUEUE_DOORBELL: Field = (30, 2);
const QUEUE_ADDRESSES: u32 = 32;

/// A device's regions, each of which begins at some place.
pub(crate) trait Registers: Send + Sync + 'static {
    fn locate(&self, region: u32) -> io::Result<u64>;
    fn read(&self, place: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write(&self, place: u64, bytes: &[u8]) -> io::Result<()>;
}

/// A block of registers. One that the device lacks is empty.
#[derive(Clone, Copy, Default)]
struct Block {
    start: u64,
    len: u32,
}

impl Block {
    fn place(self, (offset, width): Field) -> Result<u64> {
        match u64::from(offset) + width as u64 <= self.len.into() {
            true => Ok(self.start + u64::from(offset)),
            false => Err(Error::Lie("lacks a register that it must have".into())),
        }
    }
}

struct Pci<R> {
    registers: R,
    memory: SharedMemory,
    features: u64,
    common: Block,
    config: Block,
    doorbells: Block,
    doorbell_stride: u32,
    /// By queue.
    doorbell_offsets: Vec<u32>,
}

pub(crate) fn open(
    registers: impl Registers,
    wishes: &Wishes,
    memory: SharedMemory,
) -> Result<Device> {
    let header = Block { start: registers.locate(CONFIG_REGION)?, len: 256 };
    let (common, config, doorbells, doorbell_offsets) = Default::default();
    let mut pci = Pci {
        registers,
        memory: memory.clone(),
        features: 0,
        common,
        config,
        doorbells,
        doorbell_stride: 0,
        doorbell_offsets,
    };
    let kind = match pci.get(header, DEVICE_ID)?.checked_sub(FIRST_MODERN_ID) {
        Some(kind) => kind,
        None => pci.get(header, SUBSYSTEM_ID)?,
    };
    if kind != wishes.kind {
        return Err(Error::Invalid("that is another kind of device"));
    }
    pci.set(header, COMMAND, pci.get(header, COMMAND)? | COMMAND_BITS)?;
    pci.find_blocks(header)?;
    pci.negotiate(wishes)?;
    Ok(Device { features: pci.features, transport: Box::new(pci), memory })
}

impl<R: Registers> Pci<R> {
    fn get(&self, block: Block, field: Field) -> Result<u32> {
        let mut bytes = [0; 4];
        self.registers.read(block.place(field)?, &mut bytes[..field.1])?;
        Ok(u32::from_le_bytes(bytes))
    }

    fn set(&self, block: Block, field: Field, value: u32) -> Result<()> {
        Ok(self.registers.write(block.place(field)?, &value.to_le_bytes()[..field.1])?)
    }

    fn find_blocks(&mut self, header: Block) -> Result<()> {
        let mut next = self.get(header, FIRST_CAPABILITY)?;
        for _ in 0..MAX_CAPABILITIES {
            let at @ 1.. = next & 0xfc else { break };
            let word = |number: u32| self.get(header, (at + 4 * number, 4));
            let first = word(0)?;
            next = first >> 8;
            let (VENDOR_CAPABILITY, kind @ (1 | 2 | 4)) = (first & 0xff, first >> 24) else {
                continue;
            };
            let bar @ ..6 = word(1)? & 0xff else { continue };
            let block =
                Block { start: self.registers.locate(bar)? + u64::from(word(2)?), len: word(3)? };
            // Of several, the first is the best.
            match kind {
                1 if self.common.len == 0 => self.common = block,
                2 if self.doorbells.len == 0 => {
                    (self.doorbell_stride, self.doorbells) = (word(4)?, block)
                }
                4 if self.config.len == 0 => self.config = block,
                _ => {}
            }
        }
        Ok(())
    }

    fn negotiate(&mut self, wishes: &Wishes) -> Result<()> {
        let common = self.common;
        self.set(common, STATUS, 0)?;
        wait(|| Ok((self.get(common, STATUS)? == 0).then_some(())))?;
        self.advance(VIRTIO_CONFIG_S_ACKNOWLEDGE)?;
        self.advance(VIRTIO_CONFIG_S_DRIVER)?;
        let mut offered = 0;
        for half in [0, 1] {
            self.set(common, OFFERED_HALF, half)?;
            offered |= u64::from(self.get(common, OFFERED_FEATURES)?) << (32 * half);
        }
        self.features = wishes.choose(offered)?;
        for half in [0, 1] {
            self.set(common, CHOSEN_HALF, half)?;
            self.set(common, CHOSEN_FEATURES, (self.features >> (32 * half)) as u32)?;
        }
        self.advance(VIRTIO_CONFIG_S_FEATURES_OK)
    }

    fn advance(&self, status: u32) -> Result<()> {
        self.set(self.common, STATUS, self.get(self.common, STATUS)? | status)?;
        match self.get(self.common, STATUS)? & status {
            0 => Err(Error::Lie(format!("refuses the status {status}"))),
            _ => Ok(()),
        }
    }
}

impl<R: Registers> Transport for Pci<R> {
    fn config(&mut self, offset: u32, field: &mut [u8]) -> Result<bool> {
        self.registers.read(self.config.place((offset, field.len()))?, field)?;
        Ok(true)
    }

    fn add_queue(&mut self, index: u16, size: u16) -> Result<Ring> {
        let common = self.common;
        if self.get(common, QUEUE_COUNT)? <= index.into() {
            return Err(Error::TooFewQueues);
        }
        self.set(common, QUEUE, index.into())?;
        let most = self.get(common, QUEUE_SIZE)?.checked_ilog2().ok_or(Error::TooFewQueues)?;
        let mut ring = Ring::new(&self.memory, size.min(1 << most), self.features, 0)?;
        ring.suppress_interrupts();
        let parts = ring.parts();
        self.set(common, QUEUE_SIZE, parts.size.into())?;
        let addresses = [parts.descriptors, parts.available, parts.used];
        let halves = addresses.into_iter().flat_map(|address| [address, address >> 32]);
        for (offset, half) in (QUEUE_ADDRESSES..).step_by(4).zip(halves) {
            self.set(common, (offset, 4), half as u32)?;
        }
        let doorbell = self.get(common, QUEUE_DOORBELL)?.saturating_mul(self.doorbell_stride);
        self.doorbell_offsets.resize(self.doorbell_offsets.len().max(usize::from(index) + 1), 0);
        self.doorbell_offsets[usize::from(index)] = doorbell;
        self.set(common, QUEUE_ENABLE, 1).map(|()| ring)
    }

    fn start(&mut self) -> Result<()> {
        self.advance(VIRTIO_CONFIG_S_DRIVER_OK)
    }

    fn kick(&self, index: u16) -> Result<()> {
        self.set(self.doorbells, (self.doorbell_offsets[usize::from(index)], 2), index.into())
    }
}
