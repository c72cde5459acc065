//! The order in which a node's GPUs are published. It matters because the scheduler takes the first device that fits.

use std::collections::BTreeSet;

use nvidia::Gpu;

/// Sorts GPUs so that small claims break up as few NVLink groups as possible. GPUs in no group come first. The groups
/// follow, each kept together, starting with the group that has the fewest free GPUs.
pub fn sort_for_packing(gpus: &mut [&Gpu], held: &BTreeSet<String>) {
    let all = gpus.to_vec();
    gpus.sort_by_cached_key(|gpu| {
        let group: Vec<_> = all
            .iter()
            .filter(|other| gpu.nvlink_group.is_some() && other.nvlink_group == gpu.nvlink_group)
            .collect();
        let free = group.iter().filter(|member| !held.contains(&member.uuid)).count();
        // A fully held group's position does not matter, so it ranks as if idle, which saves a ResourceSlice update.
        let rank = if free == 0 { group.len() } else { free };
        (rank, group.iter().map(|member| member.minor).min(), gpu.minor)
    });
}
