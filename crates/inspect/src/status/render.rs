//! The report as tables.

use super::counters::Amounts;
use super::domains::Domain;
use super::gpus::{Gpu, Slot, State};
use super::report::{Holding, Report};
use crate::text::{counted, table};

const STATES: [State; 5] =
    [State::Free, State::PartlyHeld, State::Held, State::Unhealthy, State::Unavailable];
const LEGEND: &str = "Slots: # held, . free, ! unhealthy, - unavailable; [ ] is one device.\n";
/// A claim may have 256 pods, and one long cell widens every row.
const MAX_PODS_SHOWN: usize = 3;

pub fn tables(report: &Report) -> String {
    let mut gpus = table(
        ["NODE", "GPU", "PRODUCT", "STATE", "MIG SLOTS", "ROOM FOR", "TAINTS"],
        report.gpus.iter().map(gpu),
    );
    if report.gpus.iter().any(|gpu| !gpu.slots.is_empty()) {
        gpus += LEGEND;
    }
    let imex = report
        .imex_pools
        .iter()
        .map(|pool| [pool.name.into(), pool.channels.to_string(), pool.free.to_string()]);
    let pending = report.pending.iter().map(|pending| {
        [
            format!("{}/{}", pending.namespace, pending.claim),
            pending.verdict.reason.to_string(),
            pending.verdict.detail.clone(),
        ]
    });
    let sections = [
        gpus,
        table(["IMEX POOL", "CHANNELS", "FREE"], imex),
        table(
            ["COMPUTE DOMAIN", "STATUS", "CHANNEL", "NODES", "DETAIL"],
            report.compute_domains.iter().map(Domain::row),
        ),
        table(["POOL", "DEVICE", "CLAIM", "PODS", "USE", "UUID"], report.holdings.iter().map(holding)),
        table(["PENDING CLAIM", "REASON", "DETAIL"], pending),
        summary(report),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn gpu(gpu: &Gpu) -> [String; 7] {
    let free = gpu.free.iter().map(|(profile, count)| format!("{profile}*{count}"));
    let shares = gpu.capacity_left.values().filter(|_| gpu.state != State::Held).map(|left| amounts(left));
    [
        gpu.node.into(),
        gpu.name.into(),
        gpu.product.unwrap_or_default().into(),
        name(gpu.state).into(),
        picture(&gpu.slots),
        join(free.chain(shares), " "),
        join(gpu.taints.iter().cloned(), " "),
    ]
}

/// Draws a GPU's MIG slots, as in `[##][#]....-`.
pub fn picture(slots: &[Slot]) -> String {
    let symbol = |slot: &Slot| match slot.state {
        State::Free => '.',
        State::Held | State::PartlyHeld => '#',
        State::Unhealthy => '!',
        State::Unavailable => '-',
    };
    let draw = |run: &[Slot]| {
        let symbols: String = run.iter().map(symbol).collect();
        if run[0].device.is_some() { format!("[{symbols}]") } else { symbols }
    };
    slots.chunk_by(|a, b| a.device == b.device).map(draw).collect()
}

fn holding(holding: &Holding) -> [String; 6] {
    let holder = holding.holder;
    let more = holder.pods.len().saturating_sub(MAX_PODS_SHOWN);
    let pods = holder.pods.iter().take(MAX_PODS_SHOWN).cloned().chain((more > 0).then(|| format!("+{more}")));
    let usage = match &holder.share_id {
        _ if holder.admin_access => "admin".into(),
        Some(_) => format!("share {}", amounts(&holder.consumed_capacity)).trim_end().into(),
        None => "exclusive".into(),
    };
    [
        holding.pool.into(),
        format!("{}{}", holding.device, if holding.published { "" } else { " (withdrawn)" }),
        format!("{}/{}", holder.namespace, holder.claim),
        join(pods, ","),
        usage,
        holding.uuid.unwrap_or_default().into(),
    ]
}

fn summary(report: &Report) -> String {
    let counts =
        STATES.map(|state| (report.gpus.iter().filter(|gpu| gpu.state == state).count(), name(state)));
    let states =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!(", {count} {state}"));
    let (gpus, pending) = (counted(report.gpus.len(), "GPU"), counted(report.pending.len(), "pending claim"));
    format!("{gpus}{}; {pending}\n", states.collect::<String>())
}

fn name(state: State) -> &'static str {
    match state {
        State::Free => "free",
        State::PartlyHeld => "partly held",
        State::Held => "held",
        State::Unhealthy => "unhealthy",
        State::Unavailable => "unavailable",
    }
}

fn amounts(amounts: &Amounts) -> String {
    join(amounts.iter().map(|(name, amount)| format!("{name}={amount}")), ",")
}

fn join(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}
