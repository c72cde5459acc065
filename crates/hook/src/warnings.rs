//! Failures that do not stop the container from starting.

use std::ffi::OsStr;
use std::io;

/// Steps that were skipped.
#[derive(Default)]
pub(crate) struct Warnings(pub(crate) Vec<String>);

impl Warnings {
    pub(crate) fn ignore(&mut self, what: &str, argument: &OsStr) {
        self.0.push(format!("ignoring the unknown {what} {argument:?}"));
    }

    /// Records a warning if the step failed. Returns whether it succeeded.
    pub(crate) fn note(&mut self, step: impl std::fmt::Display, result: io::Result<()>) -> bool {
        result.map_err(|cause| self.0.push(format!("cannot {step}: {cause}"))).is_ok()
    }
}
