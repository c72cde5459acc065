//! NVML's C types.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

/// The `nvmlReturn_t` values that the simulator gives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Error {
    Uninitialized = 1,
    InvalidArgument = 2,
    NotSupported = 3,
    NoPermission = 4,
    NotFound = 6,
    InsufficientSize = 7,
    DriverNotLoaded = 9,
    Timeout = 10,
    FunctionNotFound = 13,
    GpuIsLost = 15,
    ResetRequired = 16,
    ModuleMismatch = 18,
    InUse = 19,
    InsufficientResources = 23,
    StructVersionMismatch = 25,
    Unknown = 999,
}

pub type Result<T = ()> = std::result::Result<T, Error>;

/// A pointer to which a call writes its answer.
#[repr(transparent)]
pub struct Out<'a, T>(Option<&'a mut MaybeUninit<T>>);

impl<T> Out<'_, T> {
    pub fn set(self, value: T) -> Result {
        self.0.ok_or(Error::InvalidArgument)?.write(value);
        Ok(())
    }
}

/// A `char *` to which a call writes text.
#[repr(transparent)]
pub struct Buffer(*mut u8);

impl Buffer {
    pub fn set(self, capacity: u32, text: &str) -> Result {
        if self.0.is_null() {
            return Err(Error::InvalidArgument);
        }
        if text.len() >= capacity as usize {
            return Err(Error::InsufficientSize);
        }
        // SAFETY: the caller promises `capacity` bytes, and the text with its terminator is no longer.
        unsafe { self.0.copy_from_nonoverlapping(format!("{text}\0").as_ptr(), text.len() + 1) };
        Ok(())
    }
}

/// A `const char *`.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Result<&str> {
        if self.0.is_null() {
            return Err(Error::InvalidArgument);
        }
        // SAFETY: the caller promises a C string.
        unsafe { CStr::from_ptr(self.0) }.to_str().or(Err(Error::InvalidArgument))
    }
}

/// A versioned struct, if its caller filled in this `version` and the struct's size.
pub fn versioned<T>(value: Option<&mut T>, version: usize, field: impl Fn(&T) -> u32) -> Result<&mut T> {
    let value = value.ok_or(Error::InvalidArgument)?;
    if field(value) as usize == size_of::<T>() | version << 24 {
        Ok(value)
    } else {
        Err(Error::StructVersionMismatch)
    }
}

/// Text in a fixed-size field.
pub fn field<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(0))
}

/// An array that the caller has made large enough, or null to ask only for the count.
#[repr(transparent)]
pub struct List<T>(*mut T);

impl<T> List<T> {
    /// For a call whose `count` has the array's capacity before it, and the number of items after it.
    pub fn set_within(self, count: Option<&mut u32>, items: Vec<T>) -> Result {
        let needed = items.len().try_into().or(Err(Error::Unknown))?;
        if std::mem::replace(count.ok_or(Error::InvalidArgument)?, needed) < needed {
            return Err(Error::InsufficientSize);
        }
        self.fill(items.into_iter());
        Ok(())
    }

    pub fn set(self, count: Out<u32>, items: impl Iterator<Item = T>) -> Result {
        count.set(self.fill(items))
    }

    /// Returns how many items there are.
    pub fn fill(self, items: impl Iterator<Item = T>) -> u32 {
        let mut written = 0;
        for item in items {
            if !self.0.is_null() {
                // SAFETY: NVML's contract is that the array holds the profile's maximum, or as many as the caller said.
                unsafe { self.0.add(written as usize).write(item) };
            }
            written += 1;
        }
        written
    }
}

/// A handle of a GPU, a GPU instance or a compute instance: a byte for each of their numbers, plus one.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Device(usize);

impl Device {
    pub fn of(index: usize) -> Self {
        Self(index + 1)
    }

    pub fn instance(self, id: u32) -> Self {
        Self(self.0 | (id as usize + 1) << 8)
    }

    pub fn compute(self, id: u32) -> Self {
        Self(self.0 | (id as usize + 1) << 16)
    }

    pub fn index(self) -> usize {
        (self.0 & 0xff).wrapping_sub(1)
    }

    pub fn instance_id(self) -> Result<u32> {
        self.number(1)
    }

    pub fn compute_id(self) -> Result<u32> {
        self.number(2)
    }

    fn number(self, byte: usize) -> Result<u32> {
        u32::from(self.0.to_le_bytes()[byte]).checked_sub(1).ok_or(Error::InvalidArgument)
    }
}

#[repr(C)]
pub struct PciInfo {
    pub legacy_bus_id: [u8; 16],
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
    pub device_and_vendor: u32,
    pub subsystem: u32,
    pub bus_id: [u8; 32],
}

#[repr(C)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
pub struct MemoryV2 {
    pub version: u32,
    pub total: u64,
    pub reserved: u64,
    pub free: u64,
    pub used: u64,
}

#[repr(C)]
pub struct AddressingMode {
    pub version: u32,
    pub value: u32,
}

#[repr(C)]
pub struct Event {
    pub device: Device,
    pub kind: u64,
    pub data: u64,
    pub gpu_instance: u32,
    pub compute_instance: u32,
}

#[repr(C)]
pub struct FieldValue {
    pub id: u32,
    pub scope: u32,
    pub timestamp: i64,
    pub latency: i64,
    pub kind: u32,
    pub result: u32,
    pub value: u64,
}

/// Multiprocessors, copy engines, decoders, encoders, JPEG engines and optical flow engines.
pub type Engines = [u32; 6];

#[repr(C)]
pub struct Placement {
    pub start: u32,
    pub size: u32,
}

#[repr(C)]
pub struct InstanceProfile {
    pub id: u32,
    pub peer_to_peer: u32,
    pub slices: u32,
    pub max: u32,
    pub engines: Engines,
    pub memory_mib: u64,
}

#[repr(C)]
pub struct InstanceInfo {
    pub device: Device,
    pub id: u32,
    pub profile: u32,
    pub placement: Placement,
}

#[repr(C)]
pub struct ComputeProfile {
    pub id: u32,
    pub slices: u32,
    pub max: u32,
    pub engines: Engines,
}

#[repr(C)]
pub struct ComputeInfo {
    pub device: Device,
    pub instance: Device,
    pub id: u32,
    pub profile: u32,
    pub placement: Placement,
}

#[repr(C)]
pub struct Attributes {
    pub engines: Engines,
    pub instance_slices: u32,
    pub compute_slices: u32,
    pub memory_mib: u64,
}

#[repr(C)]
pub struct Process {
    pub id: u32,
    pub memory: u64,
    pub instance: u32,
    pub compute: u32,
}

/// The argument of `nvmlDeviceSetMemoryLimits_v1`. The getter's has the bytes in use after these fields.
#[repr(C)]
pub struct MemoryLimits {
    pub cgroup: Text,
    pub soft: u64,
    pub hard: u64,
}
