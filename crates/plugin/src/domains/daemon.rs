//! What `nvidia-imex` needs from the node, and the daemons that are not this driver's.

use std::path::{Path, PathBuf};

use imex::{DaemonSpec, Target};
use model::domains::Clique;
use node::NodeSnapshot;
use node::gpu_processes::Process;
use node::host::processes;

use super::context::Context;

/// The first driver whose `nvidia-imex` takes host names in its list of peers.
const FIRST_DRIVER: [u32; 3] = [570, 158, 1];

/// Fails with the reason why no daemon can be started.
pub fn spec(context: &Context, node: &NodeSnapshot, clique: Option<&Clique>) -> Result<DaemonSpec, String> {
    let manifest = node.volume.manifest();
    let version = manifest.driver_version.to_string();
    if version.split('.').map(|part| part.parse().unwrap_or(0)).lt(FIRST_DRIVER) {
        return Err(format!(
            "driver {version} is too old: install 570.158.01 or later, or set imex.mode=hostManaged"
        ));
    }
    if ![imex::PROGRAM, imex::CONTROL_PROGRAM].iter().all(|program| manifest.items.contains_key(*program)) {
        return Err(format!(
            "driver {version} has no nvidia-imex here; install the host's package of that name"
        ));
    }
    let capability = context.settings.host.kernel().imex_capability();
    let capability = capability.ok_or("the NVIDIA driver has no capability fabric-imex-mgmt")?;
    let gpus = node.inventory.gpus.iter().map(|gpu| node.device_nodes.parent(gpu));
    let nodes = node
        .device_nodes
        .control
        .iter()
        .cloned()
        .chain(gpus)
        .chain([node.device_nodes.of_capability(capability)?]);

    let clique = clique.ok_or("the controller has not yet listed the node's clique")?;
    let slot = clique.slot_of(&context.settings.node_name).ok_or_else(|| {
        if clique.slots.len() < clique.size as usize {
            "the controller has not yet given the node a slot in its clique".to_owned()
        } else {
            format!(
                "all {} slots of the clique are taken; delete the Nodes that are gone, or raise imex.maxNodesPerClique",
                clique.size
            )
        }
    })?;
    Ok(DaemonSpec {
        driver_load: node.driver_load.clone(),
        volume: node.volume.path().into(),
        clique: clique.id.clone(),
        size: clique.size,
        slot,
        nodes: DaemonSpec::list_nodes(nodes),
    })
}

pub async fn check_hosts_daemon(node: &NodeSnapshot, socket: &Path) -> Result<(), String> {
    imex::ask_if_ready(node.volume.path(), Target::Socket(socket)).await.map_err(|cause| {
        format!("the host's nvidia-imex is not ready: {cause}. Check that service and its IMEX_CMD_UNIX_DOMAIN_PATH")
    })
}

/// Describes an `nvidia-imex` outside the IMEX pod. The kernel allows one on a node.
pub fn other_daemon(context: &Context, own_pod: &str) -> Option<String> {
    let is_daemon = |(_, directory): &(u32, PathBuf)| {
        std::fs::read_to_string(directory.join("comm"))
            .is_ok_and(|name| name.trim_end() == imex::PROCESS_NAME)
    };
    let mut daemons = processes(&context.containers.proc)
        .ok()?
        .filter(is_daemon)
        .map(|(id, _)| Process::of(&context.containers, id));
    // Tenants can read this, so it names no pod.
    Some(match daemons.find(|process| process.pod.as_deref() != Some(own_pod))? {
        Process { id, pod: None, .. } => format!(
            "the host runs its own nvidia-imex (process {id}); disable nvidia-imex.service, or set imex.mode=hostManaged"
        ),
        Process { id, .. } => {
            format!("another pod's nvidia-imex (process {id}) still runs; this node waits for its exit")
        }
    })
}
