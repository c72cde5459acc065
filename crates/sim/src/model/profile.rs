//! The cards that can be simulated.

use super::shapes::{self, Shape};

/// One model of GPU. The numbers are NVML's.
#[derive(Debug, PartialEq, Eq)]
pub struct Profile {
    /// What `--profile` calls it.
    pub name: &'static str,
    /// What NVML calls it.
    pub product: &'static str,
    /// An `nvmlDeviceArchitecture_t`.
    pub architecture: u32,
    /// Major and minor.
    pub compute_capability: (i32, i32),
    /// All of its memory.
    pub memory_mib: u64,
    /// Its PCI device ID.
    pub device_id: u32,
    /// An `nvmlDeviceAddressingModeType_t`, if the card has one.
    pub addressing_mode: Option<u32>,
    /// Its MIG profiles, ending with the whole card. None if it can't be partitioned.
    pub shapes: &'static [Shape],
}

/// Every profile.
pub const PROFILES: [Profile; 5] = [
    Profile {
        name: "a100",
        product: "NVIDIA A100-SXM4-40GB",
        architecture: 7,
        compute_capability: (8, 0),
        memory_mib: 40960,
        device_id: 0x20b0,
        addressing_mode: None,
        shapes: &shapes::A100,
    },
    Profile {
        name: "h100",
        product: "NVIDIA H100 80GB HBM3",
        architecture: 9,
        compute_capability: (9, 0),
        memory_mib: 81559,
        device_id: 0x2330,
        addressing_mode: Some(1),
        shapes: &shapes::H100,
    },
    Profile {
        name: "gb200",
        product: "NVIDIA GB200",
        architecture: 10,
        compute_capability: (10, 0),
        memory_mib: 189_471,
        device_id: 0x2941,
        addressing_mode: Some(2),
        shapes: &shapes::GB200,
    },
    Profile {
        name: "l4",
        product: "NVIDIA L4",
        architecture: 8,
        compute_capability: (8, 9),
        memory_mib: 23034,
        device_id: 0x27b8,
        addressing_mode: None,
        shapes: &[],
    },
    Profile {
        name: "a30",
        product: "NVIDIA A30",
        architecture: 7,
        compute_capability: (8, 0),
        memory_mib: 24576,
        device_id: 0x20b7,
        addressing_mode: None,
        shapes: &shapes::A30,
    },
];

impl Profile {
    /// Before Hopper, a new MIG mode takes effect at the next reset, and outlasts a reboot.
    pub fn mode_needs_reset(&self) -> bool {
        self.compute_capability.0 < 9
    }

    /// Its MIG profile of this name.
    pub fn shape(&self, name: &str) -> Option<&'static Shape> {
        self.shapes.iter().find(|shape| shape.name == name)
    }

    /// The profile of this name.
    pub fn named(name: &str) -> Result<&'static Self, String> {
        let names = || PROFILES.map(|profile| profile.name).join(", ");
        PROFILES
            .iter()
            .find(|p| p.name == name)
            .ok_or_else(|| format!("no profile {name:?}; there are {}", names()))
    }
}

/// The newest CUDA of a driver's branch, as NVML counts it: 12040 is 12.4.
pub fn cuda_version(driver_version: &str) -> i32 {
    const BRANCHES: [(&str, i32); 7] = [
        ("595", 13020),
        ("590", 13010),
        ("580", 13000),
        ("575", 12090),
        ("570", 12080),
        ("560", 12060),
        ("550", 12040),
    ];
    BRANCHES.iter().find(|(branch, _)| driver_version >= *branch).map_or(12020, |(_, cuda)| *cuda)
}
