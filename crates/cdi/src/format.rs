//! Specs as JSON and YAML text.

use std::str::FromStr;

use serde_json::Value;

use crate::{Invalid, Spec};

/// The largest spec that is read.
pub const MAX_SPEC_BYTES: usize = 4 << 20;

/// A spec file's syntax.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// Compact JSON, the cheapest for a runtime, which parses every spec again on each change.
    #[default]
    Json,
    /// YAML, for people.
    Yaml,
}

impl Format {
    /// The file extension, without the dot. Runtimes read no others.
    pub fn extension(self) -> &'static str {
        match self {
            Self::Json => "json",
            Self::Yaml => "yaml",
        }
    }

    pub(crate) fn other(self) -> Self {
        match self {
            Self::Json => Self::Yaml,
            Self::Yaml => Self::Json,
        }
    }
}

impl FromStr for Format {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Json, Self::Yaml]
            .into_iter()
            .find(|format| format.extension() == text)
            .ok_or("expected json or yaml")
    }
}

/// Why text is not a usable spec.
#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    /// It is over [`MAX_SPEC_BYTES`].
    #[error("the spec is over the limit of {MAX_SPEC_BYTES} bytes")]
    TooLarge,
    /// Bad syntax, or an unknown, missing or mistyped field.
    #[error("{0}")]
    Syntax(String),
    /// It breaks a rule of the specification.
    #[error(transparent)]
    Invalid(#[from] Invalid),
}

impl Spec {
    /// Reads and validates a spec in either format.
    pub fn parse(text: &[u8]) -> Result<Self, ParseError> {
        if text.len() > MAX_SPEC_BYTES {
            return Err(ParseError::TooLarge);
        }
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        let spec: Self = serde_json::from_slice(text)
            .or_else(|_| serde_saphyr::from_slice(text))
            .map_err(|error| ParseError::Syntax(error.to_string()))?;
        spec.validate()?;
        Ok(spec)
    }

    /// Validates the spec and writes it as text.
    pub fn render(&self, format: Format) -> Result<String, Invalid> {
        self.validate()?;
        let unwritable = |problem: String| Invalid { field: "spec".into(), problem };
        let text = match format {
            Format::Json => serde_json::to_string(self).map_err(|e| unwritable(e.to_string()))? + "\n",
            Format::Yaml => yaml_lines(&serde_json::to_value(self).map_err(|e| unwritable(e.to_string()))?)
                .into_iter()
                .map(|line| line + "\n")
                .collect(),
        };
        Ok(escape_for_yaml_readers(&text))
    }
}

/// These say what a mapping is, so they come first.
const LEADING_KEYS: [&str; 5] = ["cdiVersion", "hookName", "kind", "name", "path"];

/// Block-style YAML with every string quoted. Runtimes read YAML 1.1, where a bare `on` or `no` is
/// a boolean, and YAML 1.2 writers leave those bare.
fn yaml_lines(value: &Value) -> Vec<String> {
    match value {
        Value::Object(map) if !map.is_empty() => {
            let mut entries = Vec::from_iter(map);
            entries.sort_by_key(|(key, _)| !LEADING_KEYS.contains(&key.as_str()));
            entries.into_iter().flat_map(|(key, value)| yaml_entry(key, value)).collect()
        }
        Value::Array(items) if !items.is_empty() => {
            items.iter().flat_map(|item| indent(yaml_lines(item), "- ")).collect()
        }
        // A scalar, `[]` or `{}` is the same in JSON.
        _ => vec![serde_json::to_string(value).unwrap_or_default()],
    }
}

fn yaml_entry(key: &str, value: &Value) -> Vec<String> {
    const KEYWORDS: [&str; 10] = ["", "y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_plain = key.bytes().all(|byte| byte.is_ascii_alphabetic())
        && !KEYWORDS.contains(&key.to_lowercase().as_str());
    let key = if is_plain { key.into() } else { Value::from(key).to_string() };
    match value {
        Value::Object(_) | Value::Array(_) => {
            std::iter::once(format!("{key}:")).chain(indent(yaml_lines(value), "  ")).collect()
        }
        _ => vec![format!("{key}: {}", yaml_lines(value).concat())],
    }
}

fn indent(lines: Vec<String>, first: &'static str) -> impl Iterator<Item = String> {
    lines.into_iter().enumerate().map(move |(i, line)| format!("{}{line}", if i == 0 { first } else { "  " }))
}

/// Runtimes read both formats with a YAML parser, which refuses or folds these characters.
fn escape_for_yaml_readers(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}' => {
                escaped.push_str(&format!("\\u{:04x}", u32::from(c)));
            }
            _ => escaped.push(c),
        }
    }
    escaped
}
