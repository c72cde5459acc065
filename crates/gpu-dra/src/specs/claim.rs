//! A claim's own spec, and its CDI IDs.

use std::collections::BTreeMap;
use std::path::Path;

use cdi::{ContainerEdits, Device, Spec, SpecDir};

use super::{edits, grants};
use crate::claims::{HeldDevice, HeldMps, Record, checksum};
use crate::node::NodeSnapshot;

const KIND: &str = "k8s.gpu.nvidia.com/claim";

/// Whether it keeps containers from starting on one of its devices.
pub fn refuses(spec: &Spec) -> bool {
    let mut hooks = spec.devices.iter().flat_map(|device| &device.container_edits.hooks);
    hooks.any(|hook| hook::Refuse::is_in(&hook.args))
}

pub fn file_name(uid: &str) -> String {
    cdi::transient_name(KIND, uid)
}

/// The kubelet reports health under the first ID, so that is one that no other device has.
pub fn cdi_ids(record: &Record, device: &HeldDevice) -> Vec<String> {
    let own = cdi::qualified_name(KIND, &name_of(&record.uid, device));
    let base = cdi::qualified_name(super::base::KIND, &super::base::name_of(device));
    match device {
        _ if record.is_adopted() => device.adopted_ids.clone(),
        HeldDevice { channel: Some(_), .. } => vec![own],
        _ if device.on_demand().is_some() => vec![own, base],
        _ => vec![base, own],
    }
}

/// The Go driver's has the same form.
pub fn own_id(uid: &str, device: &str) -> String {
    cdi::qualified_name(KIND, &device_name(uid, device))
}

/// It needs no `node`, unless the record is adopted: the Go driver's IDs don't lead to the base
/// spec, so this one needs all of its edits too. `None` if the node does not show those now.
///
/// The kubelet does not ask before a restart or a later pod, so a device with a `refusal` gets a hook that fails.
pub fn spec(
    record: &Record,
    node: Option<&NodeSnapshot>,
    hook: &Path,
    refusal: impl Fn(&HeldDevice) -> Option<String>,
) -> Option<Spec> {
    let stands_alone = record.is_adopted();
    // Two requests may name one device if one has admin access. The other knows more, and comes last.
    let admin_first = record.devices.iter().filter(|device| device.admin_access).chain(record.owned());
    let distinct: BTreeMap<_, _> = admin_first.map(|device| (name_of(&record.uid, device), device)).collect();
    let device = |(name, held): (String, &HeldDevice)| {
        let mut edits = own_edits(held);
        edits
            .hooks
            .extend(refusal(held).map(|reason| edits::hook(hook, hook::Refuse { reason }.to_arguments())));
        if stands_alone {
            edits.device_nodes.extend(edits::held(node?, held)?.device_nodes);
        }
        Some(Device::new(name, edits))
    };
    let mut shared = if stands_alone { edits::driver(node?) } else { ContainerEdits::default() };
    let has_mps = record.devices.iter().any(|device| device.mps.is_some());
    shared.hooks.extend(has_mps.then(|| edits::hook(hook, hook::Mps.to_arguments())));
    Some(Spec::new(KIND, shared, distinct.into_iter().map(device).collect::<Option<_>>()?))
}

/// The numbers of a held device's own nodes. The file adds those of an adopted claim, if it can be read.
pub fn numbers_of(specs: &SpecDir, uid: &str, held: &HeldDevice) -> Vec<device_cgroup::Device> {
    let written = specs.read(&file_name(uid)).into_iter().flatten().flat_map(|spec| spec.devices);
    let own = written.filter(|device| device.name == name_of(uid, held));
    let edits: Vec<_> = own.map(|device| device.container_edits).chain([own_edits(held)]).collect();
    edits.iter().flat_map(grants::numbers).collect()
}

/// Each share under MPS has limits of its own, and one claim may have several of a device.
fn name_of(uid: &str, held: &HeldDevice) -> String {
    let name = device_name(uid, &held.name);
    match held.share_id.as_ref().filter(|_| held.mps.as_ref().is_some_and(|mps| mps.is_share)) {
        Some(share) => format!("{name}-{}", checksum(share.as_bytes())),
        None => name,
    }
}

fn device_name(uid: &str, device: &str) -> String {
    format!("{uid}-{device}")
}

/// A variable for each device, since one list would be overwritten by the next device's.
fn own_edits(device: &HeldDevice) -> ContainerEdits {
    if let Some(channel) = &device.channel {
        return ContainerEdits { device_nodes: channel.nodes.clone(), ..Default::default() };
    }
    let (name, uuid) =
        (device.name.to_uppercase().replace('-', "_"), device.own_uuid().unwrap_or(&device.uuid));
    let mut edits = device.mps.as_ref().map(mps_edits).unwrap_or_default();
    edits.env.push(format!("GPU_DRA_UUID_{name}={uuid}"));
    edits.device_nodes = device.made_nodes().into();
    edits
}

fn mps_edits(mps: &HeldMps) -> ContainerEdits {
    let mut env = vec![format!("CUDA_MPS_PIPE_DIRECTORY={}", hook::Mps::PIPE_DIRECTORY)];
    if mps.is_share {
        env.extend(
            mps.thread_percentage.map(|percentage| format!("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE={percentage}")),
        );
        // Its daemon has this one device.
        env.extend(mps.memory_limit_mib.map(|mib| format!("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0={mib}M")));
    }
    let [pipe, shm] = hook::Mps::staged(&mps.daemon);
    let mounts = [edits::bind(&mps.pipe, &pipe, "rw"), edits::bind(&mps.shm, &shm, "rw")];
    ContainerEdits { env, mounts: mounts.into(), ..Default::default() }
}
