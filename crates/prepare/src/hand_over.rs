//! Checks that the devices which no claim holds are clean: no process has a context there, and no memory has leaked.
//!
//! A release only notes that a check is due. The owning plugin pod runs the check in the background, and a prepare that
//! comes first runs it itself. Otherwise a prepare starts no NVML.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use model::devices::{DeviceLocation, gpu_name};
use model::hand_over::{DeviceLoad, HandOver, Leftover, loads};
use model::record::Record;
use node::NodeSnapshot;
use node::gpu_processes::Process;
use nvidia::{Gpu, GpuUsage, ProcessUsage};
use store::{Error, Store};

use crate::context::Context;

/// The driver frees an ended process's memory within a few seconds, so nothing is reported or withdrawn until then.
const GRACE_SECONDS: u64 = 3;
const FIRST_RECHECK: Duration = Duration::from_secs(1);
const LATER_RECHECK: Duration = Duration::from_secs(5);

/// Why the next pod can't have this device yet. The caller holds the GPU's lock.
pub(crate) fn leftovers_before_prepare(
    context: &Context,
    node: &NodeSnapshot,
    gpu: &Gpu,
    device: &DeviceLocation,
) -> Result<Option<String>, Error> {
    let store = &context.store;
    let (stored, is_checked) = (
        store.hand_overs.get(&gpu.uuid, &node.driver_load),
        store.hand_overs.releases(&gpu.uuid)?.is_empty(),
    );
    let is_clean = is_checked && stored.as_ref().is_some_and(|state| state.leftovers.is_empty());
    // A device that is held already is not handed over: this is a retry, or a further share.
    if is_clean || is_held(device, &holders(store, gpu)?) {
        return Ok(None);
    }
    let state = stored.filter(|_| is_checked).map_or_else(|| check(context, node, gpu), Ok)?;
    Ok(state
        .leftovers
        .into_iter()
        .find(|leftover| leftover.location.overlaps(device))
        .map(|leftover| leftover.cause))
}

/// Whether a release or a leftover calls for a check of the GPU.
pub fn is_due(Context { store, .. }: &Context, node: &NodeSnapshot, gpu: &Gpu) -> bool {
    !store.hand_overs.releases(&gpu.uuid).is_ok_and(|releases| releases.is_empty())
        || store.hand_overs.get(&gpu.uuid, &node.driver_load).is_none_or(|state| !state.leftovers.is_empty())
}

/// Checks a GPU if that is due, or if `sample` shows a process. Returns when to call again.
///
/// `sample` may be stale, so it never decides that a device is unclean.
pub fn follow_up(
    context: &Context,
    node: &NodeSnapshot,
    gpu: &Gpu,
    sample: Option<&GpuUsage>,
) -> Result<Option<Duration>, Error> {
    let store = &context.store;
    let stored = || store.hand_overs.get(&gpu.uuid, &node.driver_load);
    let _lock = store.claims.lock_gpu(&gpu.uuid)?;
    if !is_due(context, node, gpu) {
        let (mut state, holders) = (stored().unwrap_or_default(), holders(store, gpu)?);
        let free = sample.map(|usage| free_devices(node, gpu, usage, &holders)).unwrap_or_default();
        if free.iter().all(|load| unclaimed_processes(context, load).is_empty()) {
            free.iter().for_each(|load| state.note_level(load));
            return if stored().as_ref() == Some(&state) {
                Ok(None)
            } else {
                store.hand_overs.set(&gpu.uuid, &state).map(|()| None)
            };
        }
    }
    let state = check(context, node, gpu)?;
    Ok(is_due(context, node, gpu).then_some(if state.is_withdrawn { LATER_RECHECK } else { FIRST_RECHECK }))
}

/// The compute processes on a free device, apart from those of admin access and of the exempt namespaces.
pub fn unclaimed_processes(context: &Context, load: &DeviceLoad<'_>) -> Vec<Process> {
    let admin_pods = LazyCell::new(|| admin_pods(context, &load.location.gpu));
    let is_exempt = |process: &Process| {
        process.pod_name.as_ref().is_some_and(|(namespace, _)| context.exempt_namespaces.contains(namespace))
            || process.pod.as_ref().is_some_and(|pod| admin_pods.contains(pod))
    };
    let unclaimed = |usage: &&ProcessUsage| {
        let process = usage.is_compute.then(|| Process::of(&context.containers, usage.pid))?;
        // The host's desktop programs may have both kinds of context.
        let is_desktop = usage.is_graphics && process.pod.is_none();
        (!is_desktop && !is_exempt(&process)).then_some(process)
    };
    load.processes.iter().filter_map(unclaimed).collect()
}

/// The loads of the devices that no claim holds. A partition that was created for a claim ends with that claim.
pub fn free_devices<'a>(
    node: &NodeSnapshot,
    gpu: &Gpu,
    usage: &'a GpuUsage,
    holders: &[Record],
) -> Vec<DeviceLoad<'a>> {
    let is_created = |at| node.holdings.made.contains(&(gpu.uuid.clone(), at));
    let is_free = |load: &DeviceLoad<'_>| {
        !is_held(&load.location, holders) && !load.location.placement.is_some_and(is_created)
    };
    loads(gpu, usage).into_iter().filter(is_free).collect()
}

/// Asks NVML now, and stores and reports the result. The caller holds the GPU's lock.
fn check(context: &Context, node: &NodeSnapshot, gpu: &Gpu) -> Result<HandOver, Error> {
    let store = &context.store;
    let mut released = store.hand_overs.releases(&gpu.uuid)?;
    // A claim that still counts as a holder needs a later check.
    let indexed = store.claims.holders(&gpu.uuid)?;
    released.retain(|uid| !(indexed.contains(uid) && store.claims.has(uid)));
    let (stored, holders) = (store.hand_overs.get(&gpu.uuid, &node.driver_load), holders(store, gpu)?);
    let before = stored.clone().unwrap_or_default();
    let leftovers = find_leftovers(context, node, gpu, &holders, &before);

    let now = Timestamp::now().as_second();
    let since = if leftovers.is_empty() {
        0
    } else if before.leftovers.is_empty() {
        now
    } else {
        before.since
    };
    let is_withdrawn = !leftovers.is_empty() && now.abs_diff(since) >= GRACE_SECONDS;
    let state = HandOver {
        driver_load: node.driver_load.clone(),
        levels: before.levels.clone(),
        leftovers,
        since,
        is_withdrawn,
    };
    if stored.as_ref() != Some(&state) {
        store.hand_overs.set(&gpu.uuid, &state)?;
    }
    released.iter().try_for_each(|uid| store.hand_overs.remove_release(&gpu.uuid, uid))?;
    report(context, gpu, &before, &state);
    Ok(state)
}

fn find_leftovers(
    context: &Context,
    node: &NodeSnapshot,
    gpu: &Gpu,
    holders: &[Record],
    before: &HandOver,
) -> Vec<Leftover> {
    let whole = DeviceLocation::whole(&gpu.uuid);
    if holders.iter().any(|holder| has_all_of(holder, gpu)) {
        return Vec::new();
    }
    let usage = match GpuUsage::of(&node.nvml, &node.library(), gpu) {
        Ok(usage) if usage.processes.is_some() => usage,
        other => {
            let cause = other.err().map_or("NVML does not list them".into(), |cause| cause.to_string());
            return vec![Leftover {
                location: whole,
                cause: format!("its processes can't be checked: {cause}"),
                pid: None,
            }];
        }
    };
    let leftover = |load: DeviceLoad<'_>| {
        let process = unclaimed_processes(context, &load).into_iter().next();
        let cause = process
            .as_ref()
            .map(|process| format!("{process} still has a context on it"))
            .or_else(|| before.leaked_memory(&load))?;
        Some(Leftover { location: load.location, cause, pid: process.map(|process| process.id) })
    };
    free_devices(node, gpu, &usage, holders).into_iter().filter_map(leftover).collect()
}

fn report(context: &Context, gpu: &Gpu, before: &HandOver, now: &HandOver) {
    let withdrawn = |state: &HandOver| {
        Vec::from_iter(
            state.leftovers.iter().filter(|_| state.is_withdrawn).map(|leftover| leftover.location.clone()),
        )
    };
    let (earlier, name) = (withdrawn(before), gpu_name(gpu));
    for Leftover { location, cause, pid } in now.leftovers.iter().filter(|_| now.is_withdrawn) {
        let is_same = |old: &Leftover| (&old.location, old.pid) == (location, *pid);
        if !(before.is_withdrawn && before.leftovers.iter().any(is_same)) {
            let remedy = "End the process, or reset the GPU";
            context
                .events
                .warn("GpuNotClean", &format!("{} is withdrawn: {cause}. {remedy}", location.title(&name)));
        }
    }
    if before.is_withdrawn && !now.is_withdrawn {
        context.events.note("GpuClean", &format!("{name} is clean again"));
    }
    if earlier != withdrawn(now) {
        context.store.changes.note();
    }
}

/// The GPU's holders, up to the first that has all of it. No device is free then, however many more shares there are.
fn holders(store: &Store, gpu: &Gpu) -> Result<Vec<Record>, Error> {
    let mut holders = Vec::new();
    for holder in store.claims.read_holders(&gpu.uuid)? {
        if has_all_of(holders.push_mut(holder?), gpu) {
            break;
        }
    }
    Ok(holders)
}

fn has_all_of(holder: &Record, gpu: &Gpu) -> bool {
    holder.owned().any(|device| device.location() == DeviceLocation::whole(&gpu.uuid))
}

fn is_held(location: &DeviceLocation, holders: &[Record]) -> bool {
    holders.iter().flat_map(Record::owned).any(|device| device.location().overlaps(location))
}

/// The UIDs of the pods that have admin access to a GPU. The index by GPU lacks them, so this reads every record.
fn admin_pods(context: &Context, gpu: &str) -> BTreeSet<String> {
    let uids = context.store.claims.uids().unwrap_or_default();
    let mut records = Vec::from_iter(uids.iter().filter_map(|uid| context.store.claims.read(uid).ok()?));
    records.retain(|record| record.devices.iter().any(|device| device.admin_access && device.uuid == gpu));
    context.containers.update_pods(&mut records);
    records.into_iter().flat_map(|record| record.pods).map(|pod| pod.uid).collect()
}
