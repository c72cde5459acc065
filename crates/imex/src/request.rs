//! What the plugin asks for, and what the supervisor answers. The two may be of different releases.

use std::collections::BTreeMap;
use std::path::PathBuf;

use model::domains::Peer;
use node::DeviceNode;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The daemon restarts when this changes, and for no other change.
    pub id: String,
    pub daemon: DaemonSpec,
    /// Each peer with its slot.
    pub peers: Vec<(u32, Peer)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DaemonSpec {
    /// The load of the kernel module that the daemon is for.
    pub driver_load: String,
    /// The library volume that has the daemon's program.
    pub volume: PathBuf,
    pub clique: String,
    /// The clique's number of slots.
    pub size: u32,
    pub slot: u32,
    /// The major number, minor number and mode of each device node, by its path below `/dev`.
    pub nodes: BTreeMap<String, [u32; 3]>,
}

impl DaemonSpec {
    pub fn list_nodes(nodes: impl IntoIterator<Item = DeviceNode>) -> BTreeMap<String, [u32; 3]> {
        nodes.into_iter().map(|node| (node.name, [node.number.major, node.number.minor, node.mode])).collect()
    }

    pub(crate) fn device_nodes(&self) -> impl Iterator<Item = DeviceNode> {
        let node = |(name, &[major, minor, mode]): (&String, &[u32; 3])| DeviceNode {
            mode,
            ..DeviceNode::new(name, major, minor)
        };
        self.nodes.iter().map(node)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// The ID of the request that `state` is about.
    pub id: String,
    pub state: State,
    /// When the daemon last became ready, in milliseconds since 1970.
    pub started: Option<i64>,
    /// How often a daemon of this supervisor has ended unasked or failed to start, and the last cause.
    pub failures: u64,
    pub last_failure: String,
    /// The UID of the supervisor's pod.
    pub pod: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Ready,
    /// The daemon runs, but has stopped answering or has never become ready.
    Unresponsive,
    /// The daemon has ended or could not start, and the supervisor will try again.
    Failed,
    #[default]
    #[serde(other)]
    Starting,
}
