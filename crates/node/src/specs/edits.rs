//! Builds CDI container edits, using the host's paths.

use std::path::Path;

use cdi::{ContainerEdits, Hook, HookName, Mount, NodeType};
use model::devices::{Allocatable, Kind, Use};
use model::record::{DeviceKind, HeldDevice};
use nvidia::{Gpu, Partition};

use crate::device_nodes::DeviceNode;
use crate::snapshot::{HostFile, NodeSnapshot};

const HOOK_TIMEOUT_SECONDS: u32 = 30;
/// This stops the NVIDIA container runtime, if the node has it, from acting on an image's value of `all`.
pub const NO_LEGACY_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES=void";

/// The GPU brands that may use CUDA forward compatibility. NVIDIA's guide allows data-centre GPUs (the first two brands
/// and the vGPU brands) and some RTX cards (the last two). Other cards use the host's `libcuda`, which runs on any
/// card.
const COMPAT_BRANDS: [&str; 9] = [
    "Tesla",
    "Nvidia",
    "NvidiaVApps",
    "NvidiaVPC",
    "NvidiaVCS",
    "NvidiaVWS",
    "NvidiaCloudGaming",
    "QuadroRTX",
    "NvidiaRTX",
];

/// The edits for the driver's files and control nodes. `PATH` and `LD_LIBRARY_PATH` are left to the image, because CDI
/// can replace a variable but not append to it.
pub fn driver(node: &NodeSnapshot) -> ContainerEdits {
    let stage = |file: &HostFile| {
        bind(
            &file.seen_at,
            &hook::Setup::staged_file(file.place),
            if file.is_socket { "noexec" } else { "ro" },
        )
    };
    let nodes = [&node.device_nodes.control[..], &node.device_nodes.optional].concat();
    let mut edits = ContainerEdits {
        env: vec![NO_LEGACY_DEVICES.into()],
        device_nodes: device_nodes(node, &nodes),
        mounts: node.host_files.iter().map(stage).collect(),
        ..Default::default()
    };
    node.to_host.apply_to_edits(&mut edits);

    // The volume and the hook are added after the mapping, because their paths are already the host's.
    edits.mounts.push(bind(node.volume.path(), &hook::Setup::staged_volume(), "ro"));
    let runs_compat = |gpu: &Gpu| gpu.brand.is_some_and(|brand| COMPAT_BRANDS.contains(&brand));
    let setup = hook::Setup {
        volume: node.volume.path().into(),
        is_staged: true,
        binds: node.host_files.iter().map(|file| file.place.into()).collect(),
        allow_compat: node.inventory.gpus.iter().all(runs_compat),
    };
    edits.hooks.push(hook(&node.hook, setup.to_arguments()));
    edits
}

pub fn hook(program: &Path, args: Vec<String>) -> Hook {
    Hook {
        hook_name: HookName::CreateRuntime,
        path: program.into(),
        args,
        // With an empty list, the hook would inherit the environment variables that the image chose.
        env: vec!["LC_ALL=C".into()],
        timeout: Some(HOOK_TIMEOUT_SECONDS),
    }
}

/// The edits for a whole GPU, or for a partition: its parent GPU's node, plus its capability nodes if it exists
/// already.
pub fn device(node: &NodeSnapshot, allocatable: &Allocatable<'_>) -> Result<ContainerEdits, &'static str> {
    let nodes = &node.device_nodes;
    let own = match allocatable.kind {
        Kind::Whole => nodes.of_gpu(allocatable.gpu),
        Kind::Existing(partition) => {
            [vec![nodes.parent(allocatable.gpu)], nodes.of_partition(partition)?].concat()
        }
        Kind::OnDemand(..) => return Ok(parent(node, allocatable.gpu)),
    };
    Ok(only_nodes(node, &own))
}

/// The base spec's edits for a held device. `None` if the snapshot does not have the device.
pub fn held(node: &NodeSnapshot, held: &HeldDevice) -> Option<ContainerEdits> {
    let gpu = node.inventory.gpu(&held.uuid)?;
    match &held.kind {
        DeviceKind::ImexChannel(_) | DeviceKind::Vfio(_) => None,
        DeviceKind::Gpu => device(node, &Allocatable { gpu, kind: Kind::Whole }).ok(),
        DeviceKind::Mig(_) if held.on_demand().is_some() => Some(parent(node, gpu)),
        DeviceKind::Mig(_) => device(
            node,
            node.catalogue()
                .allocatable(gpu, Use::CurrentLayout)
                .iter()
                .find(|allocatable| held.is(allocatable))?,
        )
        .ok(),
    }
}

/// The edits that every partition of this GPU needs.
pub fn parent(node: &NodeSnapshot, gpu: &Gpu) -> ContainerEdits {
    only_nodes(node, &[node.device_nodes.parent(gpu)])
}

pub fn capability_nodes(
    node: &NodeSnapshot,
    partition: &Partition,
) -> Result<Vec<cdi::DeviceNode>, &'static str> {
    Ok(only_nodes(node, &node.device_nodes.of_partition(partition)?).device_nodes)
}

pub fn only_nodes(node: &NodeSnapshot, nodes: &[DeviceNode]) -> ContainerEdits {
    let mut edits = ContainerEdits { device_nodes: device_nodes(node, nodes), ..Default::default() };
    node.to_host.apply_to_edits(&mut edits);
    edits
}

fn device_nodes(node: &NodeSnapshot, devices: &[DeviceNode]) -> Vec<cdi::DeviceNode> {
    let convert = |device: &DeviceNode| cdi::DeviceNode {
        host_path: Some(node.device_nodes.directory.join(&device.name)),
        ..device_node(device)
    };
    devices.iter().map(convert).collect()
}

/// A node that has the same path on the host.
pub fn device_node(device: &DeviceNode) -> cdi::DeviceNode {
    cdi::DeviceNode {
        path: Path::new("/dev").join(&device.name),
        node_type: Some(NodeType::Character),
        major: device.number.major.into(),
        minor: device.number.minor.into(),
        file_mode: Some(device.mode),
        ..Default::default()
    }
}

pub fn bind(source: &Path, place: &str, option: &str) -> Mount {
    let options = [option, "nosuid", "nodev", "bind", "rprivate"].map(String::from).into();
    Mount { host_path: source.into(), container_path: place.into(), options, mount_type: String::new() }
}
