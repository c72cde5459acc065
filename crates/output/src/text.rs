//! Formats output that contains untrusted text, so that it is safe to show in a terminal.

use serde::Serialize;

/// Control characters start terminal escapes, and the other characters here reorder or break a line.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes in JSON's notation, so that one function serves both the text and the JSON output.
fn escape(text: &str, needs_it: impl Fn(char) -> bool) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if needs_it(c) { escaped += &format!("\\u{:04x}", u32::from(c)) } else { escaped.push(c) }
    }
    escaped
}

/// One line that is safe to show in a terminal.
pub fn printable(text: &str) -> String {
    escape(text, is_unsafe)
}

/// Indented JSON that is safe to show in a terminal. serde escapes only the controls below the space.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    Ok(escape(&serde_json::to_string_pretty(value)?, |c| c != '\n' && is_unsafe(c)) + "\n")
}

/// Formats aligned columns, and omits the empty ones. Returns an empty string if there are no rows.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    let width = |column: usize| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max().filter(|width| *width > 0)?;
        Some((column, widest.max(header[column].len())))
    };
    let columns: Vec<_> = (0..N).filter_map(width).collect();
    let line = |row: &[String; N]| {
        let cells = columns.iter().map(|(column, width)| {
            let cell = if row[*column].is_empty() { "-" } else { &row[*column] };
            cell.to_owned() + &" ".repeat(width + 2 - cell.chars().count())
        });
        cells.collect::<String>().trim_end().to_owned() + "\n"
    };
    let header = (!rows.is_empty()).then(|| header.map(String::from));
    header.iter().chain(&rows).map(line).collect()
}

/// Such as `1 error` or `2 errors`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first names of a list, as in `a, b and 3 more`.
pub fn some_of(names: &[impl AsRef<str>], limit: usize) -> String {
    let shown = Vec::from_iter(names.iter().take(limit).map(AsRef::as_ref)).join(", ");
    match names.len().saturating_sub(limit) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_shown_and_json_still_means_the_same() {
        let text = "é\u{1b}[2J\n\u{9b}\u{202e}";
        assert_eq!(printable(text), r"é\u001b[2J\u000a\u009b\u202e");
        let json = json(&text).unwrap();
        assert_eq!(json, "\"é\\u001b[2J\\n\\u009b\\u202e\"\n");
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    }

    #[test]
    fn a_table_leaves_out_its_empty_columns() {
        let rows = [["één", "", "x"], ["", "", "y"]].map(|row| row.map(String::from));
        assert_eq!(table(["A", "B", "C"], rows), "A    C\néén  x\n-    y\n");
        assert_eq!(table(["A"], []), "");
    }
}
