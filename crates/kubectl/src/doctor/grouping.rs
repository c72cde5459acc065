//! Merges the nodes' findings, so that each distinct one stands once.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;

use output::finding::{Entry, Finding, ok};
use output::text::counted;
use regex::Regex;

/// What differs between two nodes with the same trouble: GPUs' names, UUIDs, addresses and times.
static PARTICULARS: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?-u)(?:GPU|MIG)-[0-9a-f-]{8,}|[0-9a-f]{8}-[0-9a-f-]{27}|[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]|gpu-(?:vfio-)?\d+|GPU \d+|\d{4}-\d\d-\d\dT[\d:.]+Z";
    Regex::new(pattern).expect("the pattern is constant")
});

/// A group has the words of its first node. The nodes that passed every check share one line.
pub fn group(findings: Vec<Entry>) -> Vec<Entry> {
    let (mut groups, mut places) = (Vec::<Entry>::new(), HashMap::new());
    let mut passed = BTreeSet::from_iter(findings.iter().flat_map(|entry| entry.nodes.clone()));
    for entry in findings {
        let (rank, detail) = match &entry.finding {
            Finding::Ok { .. } => continue,
            Finding::Note { detail } => (0, detail),
            Finding::Unchecked { detail } => (1, detail),
            Finding::Failed { detail, .. } => (2, detail),
        };
        let node = entry.nodes.first();
        if let Some(node) = node.filter(|_| rank > 0) {
            passed.remove(node);
        }
        let words = PARTICULARS.replace_all(detail, "").into_owned();
        let words =
            Vec::from_iter(words.split(' ').filter(|word| Some(*word) != node.map(String::as_str))).join(" ");
        match *places.entry((rank, entry.check.clone(), words)).or_insert(groups.len()) {
            place if place < groups.len() => groups[place].nodes.extend(entry.nodes),
            _ => groups.push(entry),
        }
    }
    groups.iter_mut().for_each(|group| group.nodes.dedup());
    let passed = (!passed.is_empty())
        .then(|| ok(format!("{} passed every check", counted(passed.len(), "GPU node"))).of("nodes"));
    passed.into_iter().chain(groups).collect()
}

#[cfg(test)]
mod tests {
    use output::finding::{Report, failed};

    use super::*;

    #[test]
    fn a_thousand_nodes_with_two_faults_give_two_failures() {
        let finding = |number: u32| {
            let finding = match number % 10 {
                9 => ok("the plugin has recorded no fault"),
                rest => {
                    let xid = if rest == 0 { 48 } else { 79 };
                    failed(
                        format!("gpu-{rest} is unschedulable since 2026-01-01T00:00:0{rest}Z: XID {xid}"),
                        "reset it",
                    )
                }
            };
            finding.on("health", vec![format!("n{number}")])
        };
        let expected = "\
ok         nodes   100 GPU nodes passed every check
FAILED     health  gpu-0 is unschedulable since 2026-01-01T00:00:00Z: XID 48
                   on 100 nodes: n0, n10, n20, n30, n40, n50, n60, n70 and 92 more
                   fix: reset it
FAILED     health  gpu-1 is unschedulable since 2026-01-01T00:00:01Z: XID 79
                   on 800 nodes: n1, n2, n3, n4, n5, n6, n7, n8 and 792 more
                   fix: reset it

2 failures, 0 unchecked
";
        assert_eq!(Report::of(group((0..1000).map(finding).collect())).to_text(), expected);
    }
}
