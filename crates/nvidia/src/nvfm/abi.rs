//! The C interface of `libnvfm`.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

use libloading::{Library, Symbol};

use super::{Call, Endpoint, Error, FabricPartition, Request};

const MAX_PARTITIONS: usize = 64;
const MAX_GPUS: usize = 16;
const CONNECT_MILLISECONDS: u32 = 1000;
const VERSION_MISMATCH: c_int = -6;

type Handle = *mut c_void;

#[repr(C)]
struct ConnectParams {
    version: u32,
    address: [u8; 256],
    timeout_ms: u32,
    is_socket: u32,
    /// 1 for TCP and 2 for a socket. Version 1 ends before this field.
    address_type: u32,
}

#[repr(C)]
struct GpuInfo {
    physical_id: u32,
    uuid: [u8; 80],
    bus_id: [u8; 32],
    links: [u32; 3],
}

#[repr(C)]
struct PartitionInfo {
    id: u32,
    is_active: u32,
    count: u32,
    gpus: [GpuInfo; MAX_GPUS],
}

#[repr(C)]
struct PartitionList {
    version: u32,
    count: u32,
    most: u32,
    partitions: [PartitionInfo; MAX_PARTITIONS],
}

#[repr(C)]
struct ActivatedList {
    version: u32,
    count: u32,
    ids: [u32; MAX_PARTITIONS],
}

/// A struct's version has the struct's size in its low three bytes. The newest comes first.
const CONNECT_VERSIONS: [u32; 2] = [2 << 24 | 272, 1 << 24 | 268];
const LIST_VERSION: u32 = 1 << 24 | 131_852;
const ACTIVATED_VERSION: u32 = 1 << 24 | 264;
const _: () = assert!(
    size_of::<ConnectParams>() == 272
        && size_of::<PartitionList>() == 131_852
        && size_of::<ActivatedList>() == 264
);

/// Loads the library, connects and makes the call. The caller should exit afterwards, which closes the connection.
pub fn answer(Call { library, endpoint, request }: &Call) -> Result<Vec<FabricPartition>, Error> {
    // SAFETY: the library is NVIDIA's, and this process does nothing else.
    let loaded = unsafe { Library::new(library) };
    let loaded = loaded.map_err(|cause| Error::Failed(format!("cannot load libnvfm: {cause}")))?;
    // The library starts threads, so it must never be unloaded.
    let library = Box::leak(Box::new(loaded));
    let handle = connect(library, endpoint)?;
    let with_id = |name, id: u32| {
        // SAFETY: both calls take a live handle and a partition's ID.
        check(name, unsafe {
            symbol::<unsafe extern "C" fn(Handle, u32) -> c_int>(library, name)?(handle, id)
        })
    };
    match request {
        Request::List => return list(library, handle),
        Request::Activate(id) => with_id("fmActivateFabricPartition", *id)?,
        Request::Deactivate(id) => with_id("fmDeactivateFabricPartition", *id)?,
        Request::SetActivated(ids) => {
            let mut list = ActivatedList { version: ACTIVATED_VERSION, count: 0, ids: [0; MAX_PARTITIONS] };
            for (place, id) in list.ids.iter_mut().zip(ids) {
                (*place, list.count) = (*id, list.count + 1);
            }
            // SAFETY: the call takes a live handle and this struct.
            unsafe { with_struct(library, "fmSetActivatedFabricPartitions", handle, &mut list) }?;
        }
    }
    Ok(Vec::new())
}

fn connect(library: &Library, endpoint: &Endpoint) -> Result<Handle, Error> {
    let (text, is_socket) = match endpoint {
        Endpoint::Socket(path) => (path.as_os_str().as_bytes(), 1),
        Endpoint::Tcp(address) => (address.as_bytes(), 0),
    };
    let (shown, mut address, mut handle) = (String::from_utf8_lossy(text), [0; 256], std::ptr::null_mut());
    let too_long = || Error::Failed("Fabric Manager's address is longer than 255 bytes".into());
    address[..255].get_mut(..text.len()).ok_or_else(too_long)?.copy_from_slice(text);
    // SAFETY: the call has no arguments.
    check("fmLibInit", unsafe { symbol::<unsafe extern "C" fn() -> c_int>(library, "fmLibInit")?() })?;
    let mut attempt = |version| {
        let (timeout_ms, address_type) = (CONNECT_MILLISECONDS, is_socket + 1);
        let mut params = ConnectParams { version, address, timeout_ms, is_socket, address_type };
        // SAFETY: the call reads at most this struct, and writes one handle.
        Ok(unsafe {
            let call = symbol::<unsafe extern "C" fn(*mut ConnectParams, *mut Handle) -> c_int>(
                library,
                "fmConnect",
            )?;
            call(&raw mut params, &raw mut handle)
        })
    };
    let status = match attempt(CONNECT_VERSIONS[0])? {
        VERSION_MISMATCH => attempt(CONNECT_VERSIONS[1])?,
        status => status,
    };
    let unreachable = |cause| Error::Failed(format!("Fabric Manager does not answer at {shown}: {cause}"));
    check("fmConnect", status).map(|()| handle).map_err(unreachable)
}

fn list(library: &Library, handle: Handle) -> Result<Vec<FabricPartition>, Error> {
    // SAFETY: the struct has only integers, so zeros are valid.
    let mut list = PartitionList { version: LIST_VERSION, ..unsafe { std::mem::zeroed() } };
    // SAFETY: the call takes a live handle, and fills in this struct.
    unsafe { with_struct(library, "fmGetSupportedFabricPartitions", handle, &mut list) }?;
    let address = |gpu: &GpuInfo| CStr::from_bytes_until_nul(&gpu.bus_id).ok()?.to_str().ok()?.parse().ok();
    let partition = |info: &PartitionInfo| FabricPartition {
        id: info.id,
        is_active: info.is_active != 0,
        gpus: info.gpus.iter().take(info.count as usize).map(|gpu| (gpu.physical_id, address(gpu))).collect(),
    };
    Ok(list.partitions.iter().take(list.count as usize).map(partition).collect())
}

/// The caller guarantees that the function takes a handle and a pointer to a `T`.
unsafe fn with_struct<T>(library: &Library, name: &str, handle: Handle, value: &mut T) -> Result<(), Error> {
    // SAFETY: the caller's guarantee.
    check(name, unsafe {
        symbol::<unsafe extern "C" fn(Handle, *mut T) -> c_int>(library, name)?(handle, value)
    })
}

/// The caller guarantees that `T` is the function's type.
unsafe fn symbol<'a, T>(library: &'a Library, name: &str) -> Result<Symbol<'a, T>, Error> {
    // SAFETY: the caller's guarantee.
    unsafe { library.get(name.as_bytes()) }.map_err(|_| Error::Failed(format!("libnvfm lacks {name}")))
}

fn check(name: &str, status: c_int) -> Result<(), Error> {
    let meaning = match status {
        0 => return Ok(()),
        -3 => return Err(Error::NotSupported),
        -8 => return Err(Error::NotConfigured),
        -4 => ", the partition is not active",
        -5 => ", a timeout",
        VERSION_MISMATCH => ", an unknown version of its argument",
        -7 => ", the partition or one of its GPUs is in use",
        -9 => ", no connection",
        -10 => ", the training of an NVLink has failed",
        _ => "",
    };
    Err(Error::Failed(format!("{name} returned {status}{meaning}")))
}
