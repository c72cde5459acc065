//! The members of an NVLink clique, whose `nvidia-imex` daemons are each other's peers.

use std::collections::BTreeMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::config_map::Shared;
use crate::hash::checksum;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Clique {
    pub id: String,
    /// The number of slots. `nvidia-imex` reads its list of peers once, so the list has a name for each slot.
    pub size: u32,
    /// The slots that have a node.
    pub slots: BTreeMap<u32, Slot>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slot {
    pub node: String,
    pub peer: Peer,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    /// The address of the node's daemon pod.
    pub address: Option<IpAddr>,
    /// When the daemon last became ready. A change makes the others dial it at once, and not after their back-off.
    pub started: Option<i64>,
}

impl Clique {
    pub fn name_for(id: &str) -> String {
        format!("imex-clique-{}", checksum(id.as_bytes()))
    }

    /// A slot's host name. It is unique to the clique, so a daemon that gets another clique's old address is refused.
    pub fn host_name(id: &str, slot: u32) -> String {
        format!("imex-{}-{slot:04}", checksum(id.as_bytes()))
    }

    pub fn slot_of(&self, node: &str) -> Option<u32> {
        self.slots.iter().find(|(_, slot)| slot.node == node).map(|(index, _)| *index)
    }
}

impl Shared for Clique {
    const KIND: &str = "clique";

    fn object_name(&self) -> String {
        Self::name_for(&self.id)
    }
}
