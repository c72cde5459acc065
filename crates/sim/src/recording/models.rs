//! What `nvidia-smi` does not print of a card, inferred from its architecture, name and memory.

use crate::PROFILES;
use crate::model::shapes::Shape;

/// By `nvmlBrandType_t`, as `nvidia-smi` spells them.
pub(super) const BRANDS: [&str; 17] = [
    "Unknown",
    "Quadro",
    "Tesla",
    "NVS",
    "GRID",
    "GeForce",
    "Titan",
    "NVIDIA Virtual Applications",
    "NVIDIA Virtual PC",
    "NVIDIA Virtual Compute Server",
    "NVIDIA RTX Virtual Workstation",
    "NVIDIA Cloud Gaming",
    "Quadro RTX",
    "NVIDIA RTX",
    "NVIDIA",
    "GeForce RTX",
    "Titan RTX",
];

/// By `nvmlDeviceArchitecture_t`.
pub(super) const ARCHITECTURES: [&str; 11] = [
    "",
    "",
    "Kepler",
    "Maxwell",
    "Pascal",
    "Volta",
    "Turing",
    "Ampere",
    "Ada Lovelace",
    "Hopper",
    "Blackwell",
];

fn is_one_of(product: &str, models: &[&str]) -> bool {
    product.split([' ', '-']).any(|word| models.contains(&word))
}

pub(super) fn compute_capability(architecture: u32, product: &str) -> (i32, i32) {
    match architecture {
        2 => (3, 5),
        3 => (5, 2),
        4 if is_one_of(product, &["P100", "GP100"]) => (6, 0),
        4 => (6, 1),
        5 => (7, 0),
        6 => (7, 5),
        7 if is_one_of(product, &["A100", "A800", "A30"]) => (8, 0),
        7 => (8, 6),
        8 => (8, 9),
        9 => (9, 0),
        10 if is_one_of(product, &["RTX"]) => (12, 0),
        10 if is_one_of(product, &["B300", "GB300"]) => (10, 3),
        10 => (10, 0),
        _ => (0, 0),
    }
}

/// The MIG profiles of the nearest built-in card, scaled to this one's memory.
pub(super) fn shapes(architecture: u32, product: &str, memory_mib: u32) -> &'static [Shape] {
    let like = match architecture {
        _ if is_one_of(product, &["A30", "RTX"]) => "a30",
        ..=8 => "a100",
        9 => "h100",
        _ => "gb200",
    };
    let (memory_mib, card) = (u64::from(memory_mib).max(1), PROFILES.iter().find(|card| card.name == like));
    let scaled = |(shape, usual_mib): (&Shape, u64)| {
        let own_mib = shape.memory_mib * memory_mib / usual_mib;
        let gigabytes = ((own_mib * 8).div_ceil(memory_mib) * memory_mib.div_ceil(1024) + 4) / 8;
        let suffix = shape.name.split_once("gb").unwrap_or_default().1;
        Shape {
            name: format!("{}g.{gigabytes}gb{suffix}", shape.slices()).leak(),
            memory_mib: own_mib,
            ..*shape
        }
    };
    let usual = card.iter().flat_map(|card| card.shapes.iter().map(|shape| (shape, card.memory_mib)));
    Vec::from_iter(usual.map(scaled)).leak()
}
