//! Specs as JSON and YAML text.

use std::str::FromStr;

use crate::{Invalid, Spec};

/// The largest spec that is read.
pub const MAX_SPEC_BYTES: usize = 4 << 20;

/// A spec file's syntax.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// Compact JSON, the cheapest for a runtime, which parses every spec again on each change.
    #[default]
    Json,
    /// YAML, which is easier to read.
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
    /// The text is over [`MAX_SPEC_BYTES`].
    #[error("the spec is over the limit of {MAX_SPEC_BYTES} bytes")]
    TooLarge,
    /// Bad syntax, or an unknown, missing or mistyped field.
    #[error("{0}")]
    Syntax(String),
    /// The spec breaks a rule of the CDI specification.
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
        let text = match format {
            Format::Json => to_json(self).map_err(|error| error.to_string()),
            Format::Yaml => to_yaml(self).map_err(|error| error.to_string()),
        };
        text.map_err(|problem| Invalid { field: "spec".into(), problem })
    }
}

fn to_json(spec: &Spec) -> serde_json::Result<String> {
    Ok(escape_for_yaml_readers(&serde_json::to_string(spec)?) + "\n")
}

/// Quotes every string value. Runtimes read YAML 1.1, where a bare `on` is a boolean and `1e3` a number.
fn to_yaml(spec: &Spec) -> Result<String, serde_saphyr::ser::Error> {
    serde_saphyr::to_string_with_options(spec, serde_saphyr::ser_options! { quote_all: true })
}

/// Runtimes read JSON specs with a YAML parser too, which refuses or folds these characters unless they
/// are escaped. `serde-saphyr` escapes them in YAML output, but `serde_json` does not.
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
