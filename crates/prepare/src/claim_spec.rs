//! A claim's own CDI spec, and its CDI IDs.

use std::collections::BTreeMap;

use cdi::{ContainerEdits, Device, Spec};
use model::DriverName;
use model::hash::checksum;
use model::record::{DeviceKind, HeldDevice, Record};
use node::NodeSnapshot;
use node::specs::{domains, edits, grants, names};

use crate::checks::check_device;
use crate::context::Context;
use crate::effects::{EFFECTS, metadata_mount};
use crate::error::Error;

/// A device's CDI IDs. The kubelet reports health under the first ID, so that one must be unique to the device.
pub fn cdi_ids(driver: DriverName, record: &Record, device: &HeldDevice) -> Vec<String> {
    let own = cdi::qualified_name(&names::claim_kind(driver), &name_of(&record.uid, device));
    let base = cdi::qualified_name(&names::base_kind(driver), &names::in_base_spec(device));
    match &device.kind {
        _ if record.is_adopted() => device.adopted_ids.clone(),
        DeviceKind::ImexChannel(_) | DeviceKind::Vfio(_) => vec![own],
        DeviceKind::Mig(partition) if partition.on_demand.is_some() => vec![own, base],
        DeviceKind::Gpu | DeviceKind::Mig(_) => vec![base, own],
    }
}

/// Writes the claim's CDI spec. The caller holds the claim's lock.
pub fn write(context: &Context, record: &Record, node: Option<&NodeSnapshot>) -> Result<(), Error> {
    let name = names::claim_file(context.store.driver, &record.uid);
    // Keep a spec that blocks containers: without a scan, nothing shows that the cause has gone away.
    if node.is_none()
        && !record.is_only_vfio()
        && context.specs.read(&name).ok().flatten().is_some_and(|spec| refuses(&spec))
    {
        return Ok(());
    }
    let Some(spec) = spec(context, record, node) else { return Ok(()) };
    Ok(context.specs.write(&name, &context.grant_hook.apply(spec)).map(drop)?)
}

/// Removes the claim's CDI spec, after which no container can start with the claim.
pub fn remove(context: &Context, uid: &str) -> Result<(), Error> {
    Ok(context.specs.remove(&names::claim_file(context.store.driver, uid))?)
}

/// Adds or removes the grant hooks in every spec. Takes the locks itself, and returns false if it skipped a claim whose
/// lock was held.
pub fn refresh_hooks(context: &Context) -> Result<bool, Error> {
    let Context { store, domain_claims, specs, base, grant_hook, .. } = context;
    base.refresh_hooks()?;
    let mut is_complete = true;
    for uid in domain_claims.uids()? {
        match domain_claims.locks.try_claim(&uid)? {
            Some(_lock) => grant_hook.refresh(specs, &domains::file(&uid))?,
            None => is_complete = false,
        }
    }
    for uid in store.claims.uids()? {
        let is_withheld = matches!(store.claims.read(&uid), Ok(Some(Record { withheld: true, .. })));
        if is_withheld || store.pending_releases.contains(&uid) {
            continue;
        }
        match store.locks.try_claim(&uid)? {
            Some(_lock) => grant_hook.refresh(specs, &names::claim_file(store.driver, &uid))?,
            None => is_complete = false,
        }
    }
    Ok(is_complete)
}

/// The major and minor numbers of the device nodes that a container gets with this device. No lock is needed.
pub fn device_numbers(
    context: &Context,
    uid: &str,
    held: &HeldDevice,
) -> Result<Vec<device_cgroup::Device>, Error> {
    // An adopted claim's device nodes are only in its spec file, not in its record.
    let written = context.specs.read(&names::claim_file(context.store.driver, uid)).ok().flatten();
    let own =
        written.into_iter().flat_map(|spec| spec.devices).filter(|device| device.name == name_of(uid, held));
    let edits = Vec::from_iter(own.map(|device| device.container_edits).chain([own_edits(held)]));
    Ok(context.base.numbers_of(held)?.into_iter().chain(edits.iter().flat_map(grants::numbers)).collect())
}

/// Builds the claim's spec. Only a claim adopted from the Go driver needs `node`: its CDI IDs don't refer to the base
/// spec, so its own spec must include those edits. Returns `None` if the scan can't provide them.
fn spec(context: &Context, record: &Record, node: Option<&NodeSnapshot>) -> Option<Spec> {
    let (stands_alone, device_plugins) =
        (record.is_adopted() && !record.is_only_vfio(), context.find_device_plugins());
    let hook = |arguments| edits::hook(&context.setup_hook, arguments);
    // Two requests may name one device if one has admin access. The owning request has more edits, so it goes last and
    // wins.
    let admin_first = record.devices.iter().filter(|device| device.admin_access).chain(record.owned());
    let distinct: BTreeMap<_, _> = admin_first.map(|device| (name_of(&record.uid, device), device)).collect();
    let device = |(name, held): (String, &HeldDevice)| {
        let mut edits = own_edits(held);
        // Requests with the same device share its CDI ID, so it brings the metadata of each.
        let namesakes = record.devices.iter().filter(|other| other.metadata.is_some());
        for other in namesakes.filter(|other| name_of(&record.uid, other) == name) {
            edits
                .mounts
                .extend(metadata_mount(context, record, other).filter(|new| !edits.mounts.contains(new)));
        }
        // The kubelet does not prepare again for a container restart or a later pod, so an unusable device gets a hook
        // that fails the container's start.
        if let Err(cause) = check_device(context, held, &device_plugins, node) {
            edits.hooks.push(hook(hook::Refuse { reason: cause.to_string() }.to_arguments()));
        }
        if stands_alone && held.kind.is_for_cuda() {
            edits.device_nodes.extend(edits::held(node?, held)?.device_nodes);
        }
        Some(Device::new(name, edits))
    };
    let mut shared = if stands_alone { edits::driver(node?) } else { ContainerEdits::default() };
    shared.hooks.extend(EFFECTS.iter().flat_map(|effect| effect.hooks(context, record)).map(hook));
    let devices = distinct.into_iter().map(device).collect::<Option<_>>()?;
    Some(Spec::new(names::claim_kind(context.store.driver), shared, devices))
}

/// Whether the spec keeps containers from starting on one of its devices.
fn refuses(spec: &Spec) -> bool {
    let mut hooks = spec.devices.iter().flat_map(|device| &device.container_edits.hooks);
    hooks.any(|hook| hook::Refuse::is_in(&hook.args))
}

/// A device's name in the claim's spec. Each MPS share gets its own name, because it has its own limits and one claim
/// may have several shares of a device.
fn name_of(uid: &str, held: &HeldDevice) -> String {
    let name = names::in_claim_spec(uid, &held.name);
    match held.share_id.as_ref().filter(|_| held.mps.as_ref().is_some_and(|mps| mps.is_share)) {
        Some(share) => format!("{name}-{}", checksum(share.as_bytes())),
        None => name,
    }
}

fn own_edits(device: &HeldDevice) -> ContainerEdits {
    let mut edits = ContainerEdits::default();
    EFFECTS.iter().for_each(|effect| effect.cdi_edits(device, &mut edits));
    if device.kind.is_for_cuda() {
        // Each device gets its own variable, because a shared list would be overwritten by the next device's edits.
        let name = device.variable_suffix();
        edits.env.push(format!("GPU_DRA_UUID_{name}={}", device.own_uuid().unwrap_or(&device.uuid)));
    }
    edits
}
