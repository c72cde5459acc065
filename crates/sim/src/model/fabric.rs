//! The NVLink fabric that all of a node's GPUs are on.

use std::str::FromStr;

/// How far the GPUs have come in registering with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// There is none.
    Absent,
    /// They are registering.
    Starting,
    /// That has failed.
    Broken,
    /// That has worked.
    Ready,
}

impl Phase {
    pub(super) fn name(self) -> &'static str {
        ["absent", "starting", "broken", "ready"][self as usize]
    }
}

impl FromStr for Phase {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = [Self::Absent, Self::Starting, Self::Broken, Self::Ready];
        all.into_iter().find(|phase| phase.name() == text).ok_or("expected absent, starting, broken or ready")
    }
}

/// A node's place on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fabric {
    /// Its state.
    pub phase: Phase,
    /// The cluster's UUID, as a number. 0 is a fabric that ends at the node.
    pub cluster: u128,
    /// The clique's ID in that cluster.
    pub clique: u32,
    /// How many IMEX channels the driver has.
    pub channels: u32,
}

impl Fabric {
    /// Every GB200 node starts in the same clique. An H100's NVSwitches join only its own node's GPUs.
    pub fn usual_for(profile: &str) -> Self {
        let (phase, cluster) = match profile {
            "gb200" => (Phase::Ready, 1),
            "h100" => (Phase::Ready, 0),
            _ => (Phase::Absent, 0),
        };
        Self { phase, cluster, clique: 1, channels: 2048 }
    }
}
