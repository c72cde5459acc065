//! The findings of the checks, and how they are printed.

use serde::Serialize;

use crate::text::{counted, printable};

#[derive(Serialize)]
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

/// The finding for a check of the plugin's own files, on a node where the plugin has never run.
pub fn not_installed() -> Vec<Finding> {
    vec![unchecked("no plugin has run on this node yet")]
}

/// The fix for a problem with a file that the plugin rewrites when it starts.
pub const RESTART: &str =
    "delete the plugin's pod on this node; if the new pod does not fix this, its log says why";

#[derive(Serialize)]
pub struct Report {
    pub failures: usize,
    unchecked: usize,
    findings: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

impl Report {
    pub fn new(checks: impl IntoIterator<Item = (&'static str, Vec<Finding>)>) -> Self {
        let entries = |(check, findings): (_, Vec<_>)| {
            findings.into_iter().map(move |finding| Entry { check, finding })
        };
        let findings: Vec<_> = checks.into_iter().flat_map(entries).collect();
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
        let summary = |Entry { check, finding }: &Entry| {
            let finding = serde_json::json!(finding);
            let detail = checks.contains(check).then(|| &finding["detail"]);
            serde_json::json!({"check": check, "status": finding["status"], "detail": detail})
        };
        self.findings.iter().map(summary).collect()
    }

    pub fn to_text(&self) -> String {
        let width = self.findings.iter().map(|entry| entry.check.len()).max().unwrap_or(0);
        let mut text = String::new();
        for Entry { check, finding } in &self.findings {
            let (status, detail, fix) = match finding {
                Finding::Ok { detail } => ("ok", detail, None),
                Finding::Note { detail } => ("note", detail, None),
                Finding::Unchecked { detail } => ("unchecked", detail, None),
                Finding::Failed { detail, fix } => ("FAILED", detail, Some(format!("fix: {fix}"))),
            };
            let mut margin = [status, check];
            for line in detail.lines().chain(fix.as_deref()) {
                let [status, check] = std::mem::take(&mut margin);
                text += &format!("{status:9}  {check:width$}  {}\n", printable(line));
            }
        }
        text + &format!("\n{}, {} unchecked\n", counted(self.failures, "failure"), self.unchecked)
    }
}
