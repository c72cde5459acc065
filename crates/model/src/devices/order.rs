//! The order of a node's GPUs. The scheduler takes the first that fits.

use std::collections::BTreeSet;

use nvidia::Gpu;

/// Small claims then break up as few NVLink groups as possible: GPUs in no group come first, and then
/// each group together, those with the fewest free GPUs before the others.
pub fn sort_for_packing(gpus: &mut [&Gpu], held: &BTreeSet<String>) {
    let all = gpus.to_vec();
    gpus.sort_by_cached_key(|gpu| {
        let group: Vec<_> = all
            .iter()
            .filter(|other| gpu.nvlink_group.is_some() && other.nvlink_group == gpu.nvlink_group)
            .collect();
        let free = group.iter().filter(|member| !held.contains(&member.uuid)).count();
        // Where a full group stands makes no difference, so it keeps its place and saves a write.
        let rank = if free == 0 { group.len() } else { free };
        (rank, group.iter().map(|member| member.minor).min(), gpu.minor)
    });
}
