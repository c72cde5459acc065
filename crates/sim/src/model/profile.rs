//! The cards that can be simulated.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use super::shapes::{self, Shape};

/// The brand of data-centre GPUs since Turing.
const BRAND_NVIDIA: u32 = 14;
const BRAND_TESLA: u32 = 2;
/// The virtualization mode of a vGPU, as its guest sees it.
pub const VGPU_GUEST: u32 = 2;
/// The name of every model that is not among [`PROFILES`].
pub const RECORDED: &str = "recorded";

/// One model of GPU. The numbers are NVML's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
    /// An `nvmlBrandType_t`.
    pub brand: u32,
    /// An `nvmlGpuVirtualizationMode_t`.
    pub virtualization_mode: u32,
    /// Its MIG profiles, ending with the whole card. None if it can't be partitioned.
    pub shapes: &'static [Shape],
}

/// Every profile.
pub const PROFILES: [Profile; 6] = [
    Profile {
        name: "a100",
        product: "NVIDIA A100-SXM4-40GB",
        architecture: 7,
        compute_capability: (8, 0),
        memory_mib: 40960,
        device_id: 0x20b0,
        addressing_mode: None,
        brand: BRAND_NVIDIA,
        virtualization_mode: 0,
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
        brand: BRAND_NVIDIA,
        virtualization_mode: 0,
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
        brand: BRAND_NVIDIA,
        virtualization_mode: 0,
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
        brand: BRAND_NVIDIA,
        virtualization_mode: 0,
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
        brand: BRAND_NVIDIA,
        virtualization_mode: 0,
        shapes: &shapes::A30,
    },
    Profile {
        name: "v100",
        product: "Tesla V100-SXM2-32GB",
        architecture: 5,
        compute_capability: (7, 0),
        memory_mib: 32768,
        device_id: 0x1db5,
        addressing_mode: None,
        brand: BRAND_TESLA,
        virtualization_mode: 0,
        shapes: &[],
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

/// One line: the name, the numbers, the product and each MIG profile, with `|` between them.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name, architecture, compute_capability: (major, minor), memory_mib, device_id, brand, ..
        } = self;
        let modes = [self.virtualization_mode].into_iter().chain(self.addressing_mode);
        write!(f, "{name}|{architecture} {major} {minor} {memory_mib} {device_id} {brand}")?;
        modes.into_iter().try_for_each(|mode| write!(f, " {mode}"))?;
        write!(f, "|{}", self.product.replace(|c: char| c == '|' || c.is_control(), " "))?;
        for Shape { name, index, id, max, starts, size, memory_mib, engines } in self.shapes {
            write!(f, "|{name} {index} {id} {max} {size} {memory_mib}")?;
            engines.iter().chain(*starts).try_for_each(|number| write!(f, " {number}"))?;
        }
        Ok(())
    }
}

impl Profile {
    /// The reverse of `to_string`. Each distinct model is kept once, for the life of the process.
    pub fn parse(line: &str) -> Option<&'static Self> {
        static KNOWN: Mutex<BTreeMap<&str, &Profile>> = Mutex::new(BTreeMap::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        if !known.contains_key(line) {
            let line = &*String::from(line).leak();
            known.insert(line, Box::leak(Box::new(Self::read(line)?)));
        }
        known.get(line).copied()
    }

    fn read(line: &'static str) -> Option<Self> {
        let numbers = |text: &str| {
            Some(&*text.split(' ').map(|n| n.parse().ok()).collect::<Option<Vec<u32>>>()?.leak())
        };
        let shape = |text: &'static str| {
            let (name, rest) = text.split_once(' ')?;
            let [index, id, max, size @ 1..=64, memory, a, b, c, d, e, ref starts @ ..] = *numbers(rest)?
            else {
                return None;
            };
            let is_sound =
                name.starts_with(|c| matches!(c, '1'..='8')) && starts.iter().all(|start| *start < 64);
            is_sound.then_some(Shape {
                name,
                index,
                id,
                max,
                starts,
                size,
                memory_mib: memory.into(),
                engines: [a, b, c, d, e],
            })
        };
        let mut parts = line.split('|');
        let (name, own, product) = (parts.next()?, numbers(parts.next()?)?, parts.next()?);
        let [architecture, major, minor, memory, device_id, brand, virtualization_mode, ref addressing @ ..] =
            *own
        else {
            return None;
        };
        Some(Self {
            name,
            product,
            architecture,
            compute_capability: (major.try_into().ok()?, minor.try_into().ok()?),
            memory_mib: memory.into(),
            device_id,
            addressing_mode: addressing.first().copied(),
            brand,
            virtualization_mode,
            shapes: parts.map(shape).collect::<Option<Vec<_>>>()?.leak(),
        })
    }
}

/// The newest CUDA of a driver's branch, as NVML counts it: 12040 is 12.4.
pub fn cuda_version(driver_version: &str) -> i32 {
    const BRANCHES: [(&str, i32); 11] = [
        ("595", 13020),
        ("590", 13010),
        ("580", 13000),
        ("575", 12090),
        ("570", 12080),
        ("560", 12060),
        ("555", 12050),
        ("550", 12040),
        ("545", 12030),
        ("535", 12020),
        ("525", 12000),
    ];
    BRANCHES.iter().find(|(branch, _)| driver_version >= *branch).map_or(11070, |(_, cuda)| *cuda)
}
