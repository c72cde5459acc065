//! Formats values and lists for error messages.

use serde_json::Value;

/// An Event's message is cut at 1 KiB, so one long value must not fill it.
const MAX_QUOTED_BYTES: usize = 60;

pub(crate) fn quote(value: &Value) -> String {
    let text = value.to_string();
    let end = text.floor_char_boundary(MAX_QUOTED_BYTES);
    if end == text.len() { text } else { format!("{}...", &text[..end]) }
}

/// Joins names as in `a, b or c`.
pub(crate) fn one_of(names: &[&str]) -> String {
    match names {
        [others @ .., last] if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}
