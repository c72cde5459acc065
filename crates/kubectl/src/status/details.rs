//! The tables that have a row for each GPU, claim or namespace.

use std::collections::{BTreeMap, BTreeSet};

use api::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::Timestamp;
use output::text::table;

use super::counters::Amounts;
use super::gpus::{Gpu, Slot, State};
use super::report::{Holding, ImexPool, Report};

const LEGEND: &str =
    "Slots: # held, + shared with room left, . free, ! unhealthy, - unavailable; [ ] is one device.\n";
/// A claim may have 256 pods, and one long cell widens every row.
const MAX_PODS_SHOWN: usize = 3;
/// The capacities that shares divide. A shared partition's others, such as its slots, only describe it.
const DIVIDED: [&str; 2] = ["memory", "shares"];

pub fn gpus(gpus: &[Gpu]) -> String {
    let row = |gpu: &Gpu| {
        let free = gpu.free.iter().map(|(profile, count)| format!("{profile}*{count}"));
        let shares = gpu.open_shares.iter().map(|(profile, left)| {
            let left = amounts(left.iter().filter(|(name, _)| DIVIDED.contains(&name.as_str())));
            profile.map_or(left.clone(), |profile| format!("{profile}({left})"))
        });
        let room = Vec::from_iter(free.chain(shares)).join(" ");
        [
            gpu.node.into(),
            gpu.name.into(),
            gpu.product.unwrap_or_default().into(),
            gpu.state.name().into(),
            picture(&gpu.slots),
            room,
            gpu.why(),
        ]
    };
    let legend = if gpus.iter().any(|gpu| !gpu.slots.is_empty()) { LEGEND } else { "" };
    table(["NODE", "GPU", "PRODUCT", "STATE", "MIG SLOTS", "ROOM FOR", "REASON"], gpus.iter().map(row))
        + legend
}

/// Draws a GPU's MIG slots, as in `[##][#]....-`.
fn picture(slots: &[Slot]) -> String {
    let symbol = |slot: &Slot| match slot.state {
        State::Free => '.',
        State::Held => '#',
        State::PartlyHeld => '+',
        State::Unhealthy => '!',
        State::Unavailable | State::Maintenance | State::Excluded => '-',
    };
    let draw = |run: &[Slot]| {
        let symbols: String = run.iter().map(symbol).collect();
        if run[0].device.is_some() { format!("[{symbols}]") } else { symbols }
    };
    slots.chunk_by(|a, b| a.device == b.device).map(draw).collect()
}

pub fn imex_pools(pools: &[ImexPool]) -> String {
    table(
        ["IMEX POOL", "CHANNELS", "FREE"],
        pools.iter().map(|pool| [pool.name.into(), pool.channels.to_string(), pool.free.to_string()]),
    )
}

pub fn holdings(holdings: &[Holding]) -> String {
    let row = |holding: &Holding| {
        let holder = holding.holder;
        let more = holder.pods.len().saturating_sub(MAX_PODS_SHOWN);
        let pods =
            holder.pods.iter().take(MAX_PODS_SHOWN).cloned().chain((more > 0).then(|| format!("+{more}")));
        let usage = match &holder.share_id {
            _ if holder.admin_access => "admin".into(),
            Some(_) => format!("share {}", taken(&holder.consumed_capacity)).trim_end().into(),
            None => "exclusive".into(),
        };
        [
            holding.pool.into(),
            format!("{}{}", holding.device, if holding.published { "" } else { " (withdrawn)" }),
            format!("{}/{}", holder.namespace, holder.claim),
            Vec::from_iter(pods).join(","),
            usage,
            age(holder.since.as_ref()),
            gibibytes(holding.memory_bytes),
            gibibytes(holder.memory_used_bytes),
            age(holder.idle_since.as_ref()),
            holding.uuid.unwrap_or_default().into(),
        ]
    };
    table(
        ["POOL", "DEVICE", "CLAIM", "PODS", "USE", "AGE", "MEMORY", "USED", "IDLE", "UUID"],
        holdings.iter().map(row),
    )
}

pub fn namespaces(report: &Report) -> String {
    let mut namespaces = BTreeMap::<&str, (Vec<&Holding>, usize)>::new();
    report.holdings.iter().for_each(|own| namespaces.entry(&own.holder.namespace).or_default().0.push(own));
    report.pending.iter().for_each(|own| namespaces.entry(own.namespace).or_default().1 += 1);
    let row = |(name, (held, pending)): (&str, (Vec<&Holding>, usize))| {
        let sum = |bytes: fn(&Holding) -> Option<u64>| {
            gibibytes(held.iter().filter_map(|own| bytes(own)).reduce(u64::saturating_add))
        };
        [
            name.into(),
            BTreeSet::from_iter(held.iter().map(|own| &own.holder.claim)).len().to_string(),
            held.len().to_string(),
            held.iter().filter(|own| own.holder.idle_since.is_some()).count().to_string(),
            sum(|own| own.memory_bytes),
            sum(|own| own.holder.memory_used_bytes),
            pending.to_string(),
        ]
    };
    table(
        ["NAMESPACE", "CLAIMS", "DEVICES", "IDLE", "MEMORY", "USED", "PENDING"],
        namespaces.into_iter().map(row),
    )
}

fn taken(consumed: &Amounts) -> String {
    amounts(consumed.iter().filter(|(_, amount)| **amount != Quantity::ZERO))
}

fn amounts<'a>(amounts: impl Iterator<Item = (&'a String, &'a Quantity)>) -> String {
    Vec::from_iter(amounts.map(|(name, amount)| format!("{name}={amount}"))).join(",")
}

fn gibibytes(bytes: Option<u64>) -> String {
    bytes.map(|bytes| format!("{:.1}Gi", bytes as f64 / f64::from(1 << 30))).unwrap_or_default()
}

/// In one unit, as kubectl shows an age.
fn age(since: Option<&Time>) -> String {
    let Some(Time(since)) = since else { return String::new() };
    match (Timestamp::now().as_second() - since.as_second()).max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
