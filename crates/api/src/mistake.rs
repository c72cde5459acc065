//! What is wrong with a config, in words for the person who wrote it.

use std::fmt;

use serde_json::Value;

use crate::Path;
use crate::text::quote;

/// One thing that is wrong, at one field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mistake {
    /// The field.
    pub path: Path,
    /// The field's value, and what is allowed.
    pub problem: String,
    /// What was probably meant.
    pub suggestion: Option<String>,
}

/// Every mistake in one config. The list is never empty.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.iter().map(Mistake::to_string).collect::<Vec<_>>().join("; "))]
pub struct Mistakes(pub Vec<Mistake>);

impl Mistake {
    /// A mistake with no suggestion.
    pub fn new(path: Path, problem: impl Into<String>) -> Self {
        Self { path, problem: problem.into(), suggestion: None }
    }

    /// A mistake for a field whose `value` is not `allowed`. A null value is reported as missing.
    pub fn expected(path: Path, value: &Value, allowed: &str) -> Self {
        let found = if value.is_null() { "missing".into() } else { quote(value) };
        Self::new(path, format!("is {found}, but must be {allowed}"))
    }

    /// Adds a "did you mean", if there is one.
    pub fn suggesting(self, suggestion: Option<impl Into<String>>) -> Self {
        Self { suggestion: suggestion.map(Into::into), ..self }
    }
}

impl fmt::Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path.steps() {
            [] => write!(f, "the config {}", self.problem)?,
            _ => write!(f, "{} {}", self.path, self.problem)?,
        }
        self.suggestion.iter().try_for_each(|suggestion| write!(f, " (did you mean {suggestion:?}?)"))
    }
}
