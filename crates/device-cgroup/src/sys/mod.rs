//! The system calls that `rustix` lacks, and all of the crate's `unsafe`.

#![allow(unsafe_code)]

mod abi;

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

pub(crate) use self::abi::ONLY_IF_ABSENT;
use self::abi::{Address, Command, MAX_IDS, Name};

/// A hash map with keys of `N` bytes and values of one. No other map is ever put in this type.
#[derive(Debug)]
pub(crate) struct Set<const N: usize>(OwnedFd);

impl<const N: usize> Set<N> {
    pub(crate) fn create(name: &str, capacity: u32) -> io::Result<Self> {
        let mut attributes = abi::MapCreate {
            map_type: abi::MAP_TYPE_HASH,
            key_size: length(N)?,
            value_size: 1,
            max_entries: capacity,
            flags: abi::NO_PREALLOCATION,
            name: Name::new(name),
            ..Default::default()
        };
        // SAFETY: there is no address, and the result is a new descriptor.
        unsafe { open(Command::MapCreate, &mut attributes) }.map(Self)
    }

    /// The map with this ID, if it has this name and shape.
    pub(crate) fn open(mut id: u32, name: &str) -> io::Result<Option<Self>> {
        // SAFETY: there is no address, and the result is a new descriptor.
        let map = unsafe { open(Command::MapById, &mut id) }?;
        let mut info = abi::MapInfo::default();
        // SAFETY: this is a map, and its description has no address.
        unsafe { describe(&map, &mut info) }?;
        let fits = (info.map_type, info.key_size, info.value_size) == (abi::MAP_TYPE_HASH, length(N)?, 1);
        Ok((fits && info.name.text() == name).then_some(Self(map)))
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Fails with `E2BIG` when the set is full. An existing key is not rewritten, so concurrent readers
    /// always see it.
    pub(crate) fn insert(&self, key: &[u8; N]) -> io::Result<()> {
        let value = Address::of(&[0_u8]);
        let mut attributes = abi::Element { value, flags: ONLY_IF_ABSENT.into(), ..self.element(Some(key)) };
        // SAFETY: the kernel reads N bytes of the key, and one of a constant.
        unless(libc::EEXIST, unsafe { bpf(Command::MapUpdate, &mut attributes) }).map(drop)
    }

    /// Returns whether the key was there.
    pub(crate) fn remove(&self, key: &[u8; N]) -> io::Result<bool> {
        // SAFETY: the kernel reads N bytes of the key.
        Ok(unless(libc::ENOENT, unsafe { bpf(Command::MapDelete, &mut self.element(Some(key))) })?.is_some())
    }

    /// Lists the keys. If the current key is removed meanwhile, the kernel restarts the iteration, so no key
    /// is skipped.
    pub(crate) fn keys(&self) -> io::Result<BTreeSet<[u8; N]>> {
        let (mut keys, mut last, mut next) = (BTreeSet::new(), None, [0; N]);
        loop {
            let mut attributes =
                abi::Element { value: Address::of_mut(&mut next), ..self.element(last.as_ref()) };
            // SAFETY: the kernel reads N bytes of `last`, if there is one, and writes N to `next`.
            if unless(libc::ENOENT, unsafe { bpf(Command::MapNextKey, &mut attributes) })?.is_none() {
                return Ok(keys);
            }
            keys.insert(*last.insert(next));
        }
    }

    fn element(&self, key: Option<&[u8; N]>) -> abi::Element {
        abi::Element {
            map: self.descriptor(),
            key: key.map(Address::of).unwrap_or_default(),
            ..Default::default()
        }
    }
}

/// A device program in the kernel.
pub(crate) struct Program(OwnedFd);

impl Program {
    /// Loads a program. The verifier writes its log to `log`, if given.
    pub(crate) fn load(name: &str, code: &[[u8; 8]], log: Option<&mut [u8]>) -> io::Result<Self> {
        let mut attributes = abi::ProgramLoad {
            program_type: abi::PROGRAM_TYPE_CGROUP_DEVICE,
            instruction_count: length(code.len())?,
            instructions: Address::of(code),
            license: Address::of(c"Apache-2.0"),
            log_level: log.is_some().into(),
            log_size: length(log.as_deref().map_or(0, <[u8]>::len))?,
            log: log.map(Address::of_mut).unwrap_or_default(),
            name: Name::new(name),
            ..Default::default()
        };
        // SAFETY: both buffers go with their lengths, the license ends in NUL, and the result is a
        // new descriptor.
        unsafe { open(Command::ProgramLoad, &mut attributes) }.map(Self)
    }

    /// The IDs of the programs that are attached directly to this cgroup.
    pub(crate) fn attached_to(cgroup: &impl AsRawFd) -> io::Result<Vec<u32>> {
        let mut ids = [0_u32; MAX_IDS as usize];
        let mut attributes = abi::Query {
            cgroup: cgroup.as_raw_fd(),
            attach_type: abi::ATTACH_TYPE_CGROUP_DEVICE,
            ids: Address::of_mut(&mut ids),
            count: MAX_IDS,
            ..Default::default()
        };
        // SAFETY: the kernel writes at most MAX_IDS IDs.
        unsafe { bpf(Command::ProgramQuery, &mut attributes) }?;
        Ok(ids.into_iter().take(attributes.count as usize).collect())
    }

    /// Opens a program by ID. `None` if the program no longer exists.
    pub(crate) fn open(mut id: u32) -> io::Result<Option<Self>> {
        // SAFETY: there is no address, and the result is a new descriptor.
        Ok(unless(libc::ENOENT, unsafe { open(Command::ProgramById, &mut id) })?.map(Self))
    }

    /// The program's name, and the IDs of its maps.
    pub(crate) fn describe(&self) -> io::Result<(String, Vec<u32>)> {
        let mut maps = [0_u32; MAX_IDS as usize];
        let mut info =
            abi::ProgramInfo { map_count: MAX_IDS, maps: Address::of_mut(&mut maps), ..Default::default() };
        // SAFETY: this is a program, and the only address has room for MAX_IDS IDs.
        unsafe { describe(&self.0, &mut info) }?;
        Ok((info.name.text(), maps.into_iter().take(info.map_count as usize).collect()))
    }

    /// Attaches the program beside the cgroup's other programs, atomically replacing `old`.
    pub(crate) fn attach(&self, cgroup: &impl AsRawFd, old: Option<&Self>) -> io::Result<()> {
        let (replace, replaced) = old.map_or((0, 0), |old| (abi::REPLACE, old.0.as_raw_fd()));
        let mut attributes = abi::Attach { flags: abi::ALLOW_MULTI | replace, replaced, ..self.at(cgroup) };
        // SAFETY: there is no address.
        unsafe { bpf(Command::ProgramAttach, &mut attributes) }.map(drop)
    }

    pub(crate) fn detach(&self, cgroup: &impl AsRawFd) -> io::Result<()> {
        // SAFETY: there is no address.
        unsafe { bpf(Command::ProgramDetach, &mut self.at(cgroup)) }.map(drop)
    }

    fn at(&self, cgroup: &impl AsRawFd) -> abi::Attach {
        let (cgroup, program) = (cgroup.as_raw_fd(), self.0.as_raw_fd());
        abi::Attach { cgroup, program, attach_type: abi::ATTACH_TYPE_CGROUP_DEVICE, ..Default::default() }
    }
}

/// A cgroup's ID is also its file handle. `mount` is any open directory of the hierarchy.
pub(crate) fn cgroup_exists(mount: &impl AsRawFd, id: u64) -> io::Result<bool> {
    let handle = abi::FileHandle { size: 8, handle_type: abi::HANDLE_TYPE_KERNFS, id };
    let (mount, flags) = (mount.as_raw_fd(), libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: the handle holds as many bytes as it says, and the result is a new descriptor.
    let opened =
        unsafe { own(check(libc::syscall(libc::SYS_open_by_handle_at, mount, &raw const handle, flags))) };
    Ok(unless(libc::ESTALE, opened)?.is_some())
}

/// # Safety
/// The attributes must be the command's, and each address in them valid for what it does there.
unsafe fn bpf<T>(command: Command, attributes: &mut T) -> io::Result<libc::c_long> {
    // SAFETY: the attributes go with their size, and the caller guarantees their content.
    check(unsafe {
        libc::syscall(libc::SYS_bpf, command as libc::c_long, &raw mut *attributes, size_of::<T>())
    })
}

/// # Safety
/// As for [`bpf`], and the command must return a new descriptor.
unsafe fn open<T>(command: Command, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller guarantees valid attributes, and that the result is a new descriptor.
    unsafe { own(bpf(command, attributes)) }
}

/// # Safety
/// A success must be a new descriptor.
unsafe fn own(result: io::Result<libc::c_long>) -> io::Result<OwnedFd> {
    let descriptor = result?.try_into().map_err(io::Error::other)?;
    // SAFETY: the caller guarantees that the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

/// # Safety
/// `info` must be for this kind of object, and each address in it have room for its count.
unsafe fn describe<T>(object: &OwnedFd, info: &mut T) -> io::Result<()> {
    let (object, size) = (object.as_raw_fd(), length(size_of::<T>())?);
    // SAFETY: `info` goes with its size, and the caller guarantees its content.
    unsafe { bpf(Command::Describe, &mut abi::Describe { object, size, info: Address::of_mut(info) }) }
        .map(drop)
}

fn check(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Turns one expected error into `None`.
fn unless<T>(expected: i32, result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.raw_os_error() == Some(expected) => Ok(None),
        other => other.map(Some),
    }
}

fn length(count: usize) -> io::Result<u32> {
    count.try_into().map_err(io::Error::other)
}
