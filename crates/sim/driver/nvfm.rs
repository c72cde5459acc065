//! The simulated `libnvfm.so.1`: the C ABI of Fabric Manager's client library over a simulated node.

#![allow(unsafe_code, non_snake_case)]

#[path = "../src/model/mod.rs"]
pub mod model;

use std::ffi::{CStr, c_int};

use model::fabric_manager::{FabricManager, Service, module_id};
use model::identity::View;
use model::state::{Effect, State};
use model::storage::journal;

const BAD_PARAMETER: c_int = -1;
const NOT_SUPPORTED: c_int = -3;
const NOT_ACTIVE: c_int = -4;
const VERSION_MISMATCH: c_int = -6;
const IN_USE: c_int = -7;
const NOT_CONFIGURED: c_int = -8;
const NO_CONNECTION: c_int = -9;
const NVLINK_ERROR: c_int = -10;
const HANDLE: usize = 0xfab;

/// Version 2 adds the address's type.
#[repr(C)]
struct ConnectParams {
    version: u32,
    address: [u8; 256],
    timeout_ms: u32,
    is_socket: u32,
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
    gpus: [GpuInfo; 16],
}

#[repr(C)]
struct PartitionList {
    version: u32,
    count: u32,
    most: u32,
    partitions: [PartitionInfo; 64],
}

#[repr(C)]
struct ActivatedList {
    version: u32,
    count: u32,
    ids: [u32; 64],
}

fn is_version_1<T>(version: u32) -> bool {
    version as usize == 1 << 24 | size_of::<T>()
}

#[unsafe(no_mangle)]
extern "C" fn fmLibInit() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn fmLibShutdown() -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn fmDisconnect(handle: usize) -> c_int {
    if handle == HANDLE { 0 } else { BAD_PARAMETER }
}

#[unsafe(no_mangle)]
extern "C" fn fmConnect(params: Option<&ConnectParams>, handle: Option<&mut usize>) -> c_int {
    let (Some(params), Some(handle), Some(view)) = (params, handle, View::now()) else { return NO_CONNECTION };
    let knows_version_2 = view.state.driver_branch().is_some_and(|branch| branch >= 580);
    let is_version_2 = params.version as usize == 2 << 24 | (size_of::<ConnectParams>() + 4);
    if !is_version_1::<ConnectParams>(params.version) && !(is_version_2 && knows_version_2) {
        return VERSION_MISMATCH;
    }
    let address = CStr::from_bytes_until_nul(&params.address).unwrap_or_default().to_string_lossy();
    let is_right = match params.is_socket {
        0 => ["127.0.0.1", "127.0.0.1:6666"].contains(&&*address),
        _ => address.ends_with("/run/nvidia-fabricmanager/socket"),
    };
    *handle = HANDLE;
    let is_up = view.root.is_some() && view.state.fabric_manager.as_ref().is_some_and(|own| own.service != Service::Stopped);
    if is_right && is_up { 0 } else { NO_CONNECTION }
}

#[unsafe(no_mangle)]
extern "C" fn fmGetSupportedFabricPartitions(handle: usize, list: Option<&mut PartitionList>) -> c_int {
    let Some(list) = list.filter(|list| is_version_1::<PartitionList>(list.version)) else { return VERSION_MISMATCH };
    call("fmGetSupportedFabricPartitions", handle, Service::Running, |state, manager| {
        (list.count, list.most) = (0, 15);
        for ((id, gpus), info) in (0..).zip(state.fabric_partitions()).zip(&mut list.partitions) {
            (info.id, info.is_active, info.count) = (id, manager.active.contains(&id).into(), gpus.len() as u32);
            for (index, info) in gpus.into_iter().zip(&mut info.gpus) {
                *info = GpuInfo { physical_id: module_id(index), uuid: [0; 80], bus_id: [0; 32], links: [18, 18, 25_781] };
                // From Hopper on, Fabric Manager knows only the module IDs.
                if state.gpus[index].profile.compute_capability.0 < 9 {
                    info.bus_id[..16].copy_from_slice(format!("{:0>16}", state.gpus[index].address()).to_uppercase().as_bytes());
                }
            }
            list.count += 1;
        }
        Ok(None)
    })
}

#[unsafe(no_mangle)]
extern "C" fn fmActivateFabricPartition(handle: usize, id: u32) -> c_int {
    call("fmActivateFabricPartition", handle, Service::Running, |state, manager| {
        let all = state.fabric_partitions();
        let own = all.get(id as usize).ok_or(BAD_PARAMETER)?;
        if manager.active.iter().flat_map(|other| &all[*other as usize]).any(|gpu| own.contains(gpu)) {
            return Err(IN_USE);
        }
        manager.active.insert(id);
        Ok(Some(format!("activate {id}")))
    })
}

#[unsafe(no_mangle)]
extern "C" fn fmDeactivateFabricPartition(handle: usize, id: u32) -> c_int {
    call("fmDeactivateFabricPartition", handle, Service::Running, |_, manager| {
        manager.active.remove(&id).then(|| Some(format!("deactivate {id}"))).ok_or(NOT_ACTIVE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn fmSetActivatedFabricPartitions(handle: usize, list: Option<&ActivatedList>) -> c_int {
    let Some(list) = list.filter(|list| is_version_1::<ActivatedList>(list.version)) else { return VERSION_MISMATCH };
    call("fmSetActivatedFabricPartitions", handle, Service::Resuming, |_, manager| {
        let ids = list.ids.get(..list.count as usize).ok_or(BAD_PARAMETER)?;
        *manager = FabricManager { service: Service::Running, active: ids.iter().copied().collect() };
        Ok(Some(format!("resume {ids:?}")))
    })
}

/// Runs `work` if Fabric Manager is in the state `needed`. `work` returns its line for the journal.
fn call(
    name: &str,
    handle: usize,
    needed: Service,
    work: impl FnOnce(&State, &mut FabricManager) -> Result<Option<String>, c_int>,
) -> c_int {
    let Some(root) = View::now().and_then(|view| view.root).filter(|_| handle == HANDLE) else { return NO_CONNECTION };
    let fault = || Some(State::load(&root).ok()?.faults.iter().rfind(|fault| fault.call == name)?.effect);
    while fault() == Some(Effect::Hang) {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    if fault() == Some(Effect::Unknown) {
        return NVLINK_ERROR;
    }
    let run = |state: &mut State| {
        let mut manager = state.fabric_manager.clone().ok_or(NO_CONNECTION)?;
        let line = match manager.service {
            service if service == needed => work(state, &mut manager)?,
            Service::Stopped => return Err(NO_CONNECTION),
            Service::Resuming => return Err(NOT_CONFIGURED),
            Service::Running | Service::Unpartitioned => return Err(NOT_SUPPORTED),
        };
        line.inspect(|line| journal(&root, line));
        state.fabric_manager = Some(manager);
        Ok(())
    };
    State::update(&root, run).unwrap_or(Err(NO_CONNECTION)).err().unwrap_or(0)
}
