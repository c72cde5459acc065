//! The findings of the checks, and how they are printed.

use serde::{Deserialize, Serialize};

use crate::text::{counted, printable, some_of};

#[derive(Serialize, Deserialize)]
#[serde(tag = "status", rename_all = "camelCase")]
pub enum Finding {
    Ok {
        detail: String,
    },
    /// Worth knowing, but not a failure: the GPUs are still available, or are withheld on purpose.
    Note {
        detail: String,
    },
    /// The check could not be made.
    Unchecked {
        detail: String,
    },
    Failed {
        detail: String,
        fix: String,
    },
}

pub fn ok(detail: impl ToString) -> Finding {
    Finding::Ok { detail: detail.to_string() }
}

pub fn note(detail: impl ToString) -> Finding {
    Finding::Note { detail: detail.to_string() }
}

pub fn unchecked(reason: impl ToString) -> Finding {
    Finding::Unchecked { detail: reason.to_string() }
}

pub fn failed(detail: impl ToString, fix: impl ToString) -> Finding {
    Finding::Failed { detail: detail.to_string(), fix: fix.to_string() }
}

/// Returns the findings, or one `Ok` finding with `detail` if there are none.
pub fn or_ok(findings: impl IntoIterator<Item = Finding>, detail: impl ToString) -> Vec<Finding> {
    let findings: Vec<_> = findings.into_iter().collect();
    if findings.is_empty() { vec![ok(detail)] } else { findings }
}

/// A text has at most this many of a finding's nodes.
const MAX_NODES_SHOWN: usize = 8;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub failures: usize,
    unchecked: usize,
    pub findings: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub check: String,
    #[serde(flatten)]
    pub finding: Finding,
    /// The nodes that have this finding, in a report about a cluster.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
}

impl Finding {
    pub fn of(self, check: &str) -> Entry {
        self.on(check, Vec::new())
    }

    pub fn on(self, check: &str, nodes: Vec<String>) -> Entry {
        Entry { check: check.into(), finding: self, nodes }
    }
}

impl Report {
    pub fn new(checks: impl IntoIterator<Item = (&'static str, Vec<Finding>)>) -> Self {
        let entries =
            |(check, findings): (_, Vec<Finding>)| findings.into_iter().map(move |finding| finding.of(check));
        Self::of(checks.into_iter().flat_map(entries).collect())
    }

    pub fn of(findings: Vec<Entry>) -> Self {
        let count = |is_wanted: fn(&Finding) -> bool| {
            findings.iter().filter(|entry| is_wanted(&entry.finding)).count()
        };
        Self {
            failures: count(|finding| matches!(finding, Finding::Failed { .. })),
            unchecked: count(|finding| matches!(finding, Finding::Unchecked { .. })),
            findings,
        }
    }

    /// Returns each finding's check and status. The detail is included only for the given checks.
    pub fn with_details_of(&self, checks: &[&str]) -> Vec<serde_json::Value> {
        let summary = |Entry { check, finding, .. }: &Entry| {
            let finding = serde_json::json!(finding);
            let detail = checks.contains(&check.as_str()).then(|| &finding["detail"]);
            serde_json::json!({"check": check, "status": finding["status"], "detail": detail})
        };
        self.findings.iter().map(summary).collect()
    }

    /// Fails if any check has.
    pub fn outcome(&self) -> Result<(), crate::Fatal> {
        if self.failures == 0 {
            Ok(())
        } else {
            Err(format!("found {}", counted(self.failures, "failure")).into())
        }
    }

    pub fn to_text(&self) -> String {
        let width = self.findings.iter().map(|entry| entry.check.len()).max().unwrap_or(0);
        let mut text = String::new();
        for Entry { check, finding, nodes } in &self.findings {
            let (status, detail, fix) = match finding {
                Finding::Ok { detail } => ("ok", detail, None),
                Finding::Note { detail } => ("note", detail, None),
                Finding::Unchecked { detail } => ("unchecked", detail, None),
                Finding::Failed { detail, fix } => ("FAILED", detail, Some(format!("fix: {fix}"))),
            };
            let nodes = (!nodes.is_empty())
                .then(|| format!("on {}: {}", counted(nodes.len(), "node"), some_of(nodes, MAX_NODES_SHOWN)));
            let mut margin = [status, check];
            for line in detail.lines().chain(nodes.as_deref()).chain(fix.as_deref()) {
                let [status, check] = std::mem::take(&mut margin);
                text += &format!("{status:9}  {check:width$}  {}\n", printable(line));
            }
        }
        text + &format!("\n{}, {} unchecked\n", counted(self.failures, "failure"), self.unchecked)
    }
}
