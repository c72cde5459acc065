//! `gpu-dra validate`: finds mistakes in manifests that would leave a pod pending.

mod check;
mod claim;
mod configs;
mod document;
mod domains;
mod lines;
mod names;
mod objects;
mod read;
mod request;
mod selectors;

use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;

use api::Mistake;
use output::Fatal;
use output::{Output, print};
use serde::Serialize;

use self::check::{Check, Severity};
use self::document::Document;
use self::objects::Object;
use self::read::Unreadable;
use output::text::{self, counted, printable};

#[derive(Default, Serialize)]
struct Report {
    /// The number of claims, templates, classes and configs.
    checked: usize,
    /// The number of objects of other kinds.
    skipped: usize,
    findings: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    severity: Severity,
    file: String,
    line: Option<u64>,
    object: Option<String>,
    field: Option<String>,
    problem: String,
    suggestion: Option<String>,
}

pub fn run(files: &[PathBuf], output: Output) -> Result<(), Fatal> {
    let files: Vec<_> =
        files.iter().map(|path| (path.display().to_string(), read::documents(path))).collect();
    let report = Report::of(&files);
    let errors = report.findings.iter().filter(|finding| finding.severity == Severity::Error).count();
    let summary = format!(
        "{} and {} in {}; {} skipped",
        counted(errors, "error"),
        counted(report.findings.len() - errors, "warning"),
        counted(report.checked, "object"),
        counted(report.skipped, "other"),
    );
    match output {
        Output::Json => print(&text::json(&report)?)?,
        Output::Text => {
            let lines =
                report.findings.iter().map(Finding::to_string).chain((errors == 0).then(|| summary.clone()));
            print(&lines.map(|line| printable(&line) + "\n").collect::<String>())?;
        }
    }
    if errors == 0 { Ok(()) } else { Err(summary.into()) }
}

impl Report {
    fn of(files: &[(String, Result<Vec<Document>, Unreadable>)]) -> Self {
        let documents = files.iter().filter_map(|(_, documents)| documents.as_ref().ok()).flatten();
        let classes = documents.flat_map(objects::within).filter_map(|object| object.class_name()).collect();
        let mut report = Self::default();
        for (file, documents) in files {
            match documents {
                // Empty input often means that the command before a pipe has failed.
                Ok(documents) if documents.is_empty() => {
                    report.findings.push(Finding::about_file(
                        Severity::Warning,
                        file,
                        None,
                        "the file has no documents",
                    ));
                }
                Ok(documents) => documents.iter().for_each(|document| report.add(file, document, &classes)),
                Err(Unreadable { line, problem }) => {
                    report.findings.push(Finding::about_file(Severity::Error, file, *line, problem));
                }
            }
        }
        report
    }

    fn add(&mut self, file: &str, document: &Document, classes: &BTreeSet<&str>) {
        for object in objects::within(document) {
            let mut check = Check::new(classes);
            let count = if object.check(&mut check) { &mut self.checked } else { &mut self.skipped };
            *count += 1;
            let start = self.findings.len();
            self.findings
                .extend(check.found.into_iter().map(|found| Finding::new(file, document, &object, found)));
            self.findings[start..].sort_by_key(|finding| finding.line);
        }
    }
}

impl Finding {
    fn about_file(severity: Severity, file: &str, line: Option<u64>, problem: &str) -> Self {
        Self {
            severity,
            file: file.into(),
            line,
            object: None,
            field: None,
            problem: problem.into(),
            suggestion: None,
        }
    }

    fn new(
        file: &str,
        document: &Document,
        object: &Object,
        (severity, mistake): (Severity, Mistake),
    ) -> Self {
        Self {
            severity,
            file: file.into(),
            line: document.line_of(&mistake.path),
            object: Some(object.title().unwrap_or_else(|| format!("document {}", document.number))),
            field: Some(mistake.path.to_string()).filter(|path| !path.is_empty()),
            problem: mistake.problem,
            suggestion: mistake.suggestion,
        }
    }
}

/// Formats a finding as compilers do, so that editors can jump to the line.
impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        let severity = if self.severity == Severity::Error { "error" } else { "warning" };
        write!(f, "{}{line}: {severity}: ", self.file)?;
        if let Some(object) = &self.object {
            write!(f, "{object}: {} ", self.field.as_deref().unwrap_or("it"))?;
        }
        f.write_str(&self.problem)?;
        self.suggestion.iter().try_for_each(|suggestion| write!(f, " (did you mean {suggestion:?}?)"))
    }
}
