//! The structures that system calls pass to the kernel. Each one for `bpf(2)` is a prefix of the kernel's
//! structure, whose other fields default to zero. None has implicit padding, because the kernel refuses
//! non-zero padding.

use std::os::fd::RawFd;

pub(super) const MAP_TYPE_HASH: u32 = 1;
pub(super) const PROGRAM_TYPE_CGROUP_DEVICE: u32 = 15;
pub(super) const ATTACH_TYPE_CGROUP_DEVICE: u32 = 6;
pub(super) const HANDLE_TYPE_KERNFS: i32 = 0xfe;

pub(super) const NO_PREALLOCATION: u32 = 1;
pub(crate) const ONLY_IF_ABSENT: u8 = 1;
pub(super) const ALLOW_MULTI: u32 = 2;
pub(super) const REPLACE: u32 = 4;

/// The kernel's limit both on a cgroup's programs and on a program's maps.
pub(super) const MAX_IDS: u32 = 64;

pub(super) enum Command {
    MapCreate = 0,
    MapUpdate = 2,
    MapDelete = 3,
    MapNextKey = 4,
    ProgramLoad = 5,
    ProgramAttach = 8,
    ProgramDetach = 9,
    ProgramById = 13,
    MapById = 14,
    Describe = 15,
    ProgramQuery = 16,
}

#[derive(Default)]
#[repr(C, align(8))]
pub(super) struct Address(u64);

impl Address {
    pub(super) fn of<T: ?Sized>(value: &T) -> Self {
        Self(std::ptr::from_ref(value).expose_provenance() as u64)
    }

    pub(super) fn of_mut<T: ?Sized>(value: &mut T) -> Self {
        Self(std::ptr::from_mut(value).expose_provenance() as u64)
    }
}

/// Up to 15 bytes and a NUL.
#[derive(Default)]
#[repr(C)]
pub(super) struct Name([u8; 16]);

impl Name {
    pub(super) fn new(text: &str) -> Self {
        let mut name = Self::default();
        name.0[..15].iter_mut().zip(text.bytes()).for_each(|(place, byte)| *place = byte);
        name
    }

    pub(super) fn text(&self) -> String {
        self.0.iter().take_while(|byte| **byte != 0).map(|byte| char::from(*byte)).collect()
    }
}

#[derive(Default)]
#[repr(C)]
pub(super) struct MapCreate {
    pub map_type: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    pub flags: u32,
    pub unused: [u32; 2],
    pub name: Name,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Element {
    pub map: RawFd,
    pub padding: u32,
    pub key: Address,
    /// The value, or for `MapNextKey` the buffer for the next key.
    pub value: Address,
    pub flags: u64,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct ProgramLoad {
    pub program_type: u32,
    pub instruction_count: u32,
    pub instructions: Address,
    pub license: Address,
    pub log_level: u32,
    pub log_size: u32,
    pub log: Address,
    pub unused: [u32; 2],
    pub name: Name,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Attach {
    pub cgroup: RawFd,
    pub program: RawFd,
    pub attach_type: u32,
    pub flags: u32,
    pub replaced: RawFd,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Query {
    pub cgroup: RawFd,
    pub attach_type: u32,
    pub flags: [u32; 2],
    pub ids: Address,
    pub count: u32,
    /// Room for newer fields, which a kernel may write regardless of the size that it was given.
    pub unused: [u32; 25],
}

#[repr(C)]
pub(super) struct Describe {
    pub object: RawFd,
    pub size: u32,
    pub info: Address,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct MapInfo {
    pub map_type: u32,
    pub id: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub unused: [u32; 2],
    pub name: Name,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct ProgramInfo {
    pub unused: [u32; 13],
    pub map_count: u32,
    pub maps: Address,
    pub name: Name,
}

#[repr(C)]
pub(super) struct FileHandle {
    pub size: u32,
    pub handle_type: i32,
    pub id: u64,
}
