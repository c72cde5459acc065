//! The report as text: a summary that fits a screen, and the details that were asked for.

use std::collections::BTreeMap;

use api::cluster::Readiness;
use output::text::{counted, some_of, table};

use super::details;
use super::domains::Domain;
use super::gpus::{Gpu, State};
use super::query::{Detail, Query};
use super::report::Report;
use super::tally::{self, Tally};

/// The most problems, domains or pending claims in the summary.
const MAX_ROWS: usize = 15;

pub fn tables(report: &Report, query: &Query) -> String {
    let shown =
        |detail, table: &dyn Fn() -> String| if query.shows(detail) { table() } else { String::new() };
    let limit = |detail| if query.shows(detail) { usize::MAX } else { MAX_ROWS };
    let domains = report
        .compute_domains
        .iter()
        .filter(|own| query.shows(Detail::Domain) || own.status != Readiness::Ready);
    let pending = report.pending.iter().map(|pending| {
        [
            format!("{}/{}", pending.namespace, pending.claim),
            pending.verdict.reason.to_string(),
            pending.verdict.detail.clone(),
        ]
    });
    let knows_idle = report.models.iter().any(|model| model.idle.is_some());
    let silence = (!report.silent_nodes.is_empty()).then(|| {
        let reason = "its plugin publishes nothing, so its GPUs are not counted; run doctor";
        ["silent node".into(), "?".into(), some_of(&report.silent_nodes, 3), reason.into()]
    });
    let summarised = if query.shows(Detail::Gpu) { &[] } else { &report.gpus[..] };
    let sections = [
        tallies("MODEL", &report.models),
        shown(Detail::Node, &|| tallies("NODE", &tally::by(&report.gpus, knows_idle, |gpu| gpu.node))),
        shown(Detail::Gpu, &|| details::gpus(&report.gpus)),
        capped(
            ["PROBLEM", "GPUS", "NODES", "REASON"],
            silence.into_iter().chain(problems(summarised)),
            MAX_ROWS,
            "gpu",
        ),
        shown(Detail::Domain, &|| details::imex_pools(&report.imex_pools)),
        capped(
            ["COMPUTE DOMAIN", "STATUS", "CHANNEL", "NODES", "DETAIL"],
            domains.map(Domain::row),
            limit(Detail::Domain),
            "domain",
        ),
        shown(Detail::Namespace, &|| details::namespaces(report)),
        shown(Detail::Claim, &|| details::holdings(&report.holdings)),
        capped(["PENDING CLAIM", "REASON", "DETAIL"], pending, limit(Detail::Claim), "claim"),
        summary(report),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n")
}

fn capped<const N: usize>(
    header: [&str; N],
    mut rows: impl Iterator<Item = [String; N]>,
    limit: usize,
    detail: &str,
) -> String {
    let text = table(header, rows.by_ref().take(limit));
    match rows.count() {
        0 => text,
        more => format!("{text}and {more} more, which --by {detail} shows\n"),
    }
}

fn tallies(title: &str, tallies: &[Tally]) -> String {
    let row = |own: &Tally| {
        let [total, free, held, unhealthy, maintenance, unavailable] =
            [own.total, own.free, own.held, own.unhealthy, own.maintenance, own.unavailable]
                .map(|count| count.to_string());
        let idle = own.idle.map(|count| count.to_string()).unwrap_or_default();
        [own.name.into(), total, free, held, idle, unhealthy, maintenance, unavailable]
    };
    table(
        [title, "TOTAL", "FREE", "HELD", "IDLE", "UNHEALTHY", "MAINTENANCE", "UNAVAILABLE"],
        tallies.iter().map(row),
    )
}

/// One row for each state and reason, with the gravest first.
fn problems(gpus: &[Gpu]) -> impl Iterator<Item = [String; 4]> {
    let mut groups = BTreeMap::<_, Vec<&Gpu>>::new();
    for gpu in gpus.iter().filter(|gpu| gpu.state > State::Held) {
        groups.entry((gpu.state, gpu.why())).or_default().push(gpu);
    }
    groups.into_iter().map(|((state, reason), gpus)| {
        let place = |on_node: &[&Gpu]| match on_node {
            [only] => format!("{}/{}", only.node, only.name),
            _ => on_node[0].node.into(),
        };
        let places = Vec::from_iter(gpus.chunk_by(|a, b| a.node == b.node).map(place));
        [state.name().into(), gpus.len().to_string(), some_of(&places, 3), reason]
    })
}

fn summary(report: &Report) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    report.gpus.iter().for_each(|gpu| *counts.entry(gpu.state).or_default() += 1);
    let states = counts.iter().map(|(state, count)| format!(", {count} {}", state.name()));
    let (gpus, pending) = (counted(report.gpus.len(), "GPU"), counted(report.pending.len(), "pending claim"));
    format!("{gpus}{}; {pending}\n", states.collect::<String>())
}
