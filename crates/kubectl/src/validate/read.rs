//! Reads a YAML or JSON file into its documents.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_saphyr::UserMessageFormatter;

use super::document::Document;
use super::lines::Lines;
use super::objects;

const MAX_FILE_BYTES: usize = 8 << 20;
const MAX_OBJECTS: usize = 20_000;
/// Limits after aliases are expanded. They stop a small file from filling the memory.
const MAX_YAML_NODES: usize = 1_000_000;
const MAX_YAML_TEXT_BYTES: usize = 4 * MAX_FILE_BYTES;

pub struct Unreadable {
    pub line: Option<u64>,
    pub problem: String,
}

pub fn documents(path: &Path) -> Result<Vec<Document>, Unreadable> {
    let text = text(path).map_err(|error| Unreadable { line: None, problem: error.to_string() })?;
    let mut documents = parse(&text).map_err(|error| misplaced_space(&text).unwrap_or(error))?;
    if documents.iter().any(|document| has_swallowed_space(&document.value))
        && let Some(unreadable) = misplaced_space(&text)
    {
        return Err(unreadable);
    }
    if documents.len() > MAX_OBJECTS || documents.iter().flat_map(objects::within).nth(MAX_OBJECTS).is_some()
    {
        return Err(Unreadable {
            line: None,
            problem: format!("the file has more than {MAX_OBJECTS} objects; split it"),
        });
    }
    documents.retain(|document| !document.value.is_null());
    (1..).zip(&mut documents).for_each(|(number, document)| document.number = number);
    Ok(documents)
}

/// A space that looks like any other, but is a letter to YAML and JSON. Web pages and word processors put them in.
fn is_odd_space(c: char) -> bool {
    c.is_whitespace() && !c.is_ascii()
}

fn odd_space_in(number: usize, c: char) -> Unreadable {
    let problem = format!(
        "the line has a no-break space or a similar one (U+{:04X}); replace each with a plain space",
        u32::from(c)
    );
    Unreadable { line: Some(number as u64 + 1), problem }
}

/// The first such space that indents a line, or follows a key or a dash. YAML may accept it, and read something else.
fn misplaced_space(text: &str) -> Option<Unreadable> {
    let in_line = |(number, line): (usize, &str)| {
        let (before, rest) = line.split_at(line.find(is_odd_space)?);
        let before = before.trim_start_matches([' ', '-']).trim_end();
        let follows_key = before.strip_suffix(':').is_some_and(|key| !key.contains([' ', '#']));
        (before.is_empty() || follows_key).then(|| rest.chars().next().map(|c| odd_space_in(number, c)))?
    };
    text.lines().enumerate().find_map(in_line)
}

/// Whether a key or a one-line value has such a space at its start or after a colon.
fn has_swallowed_space(value: &Value) -> bool {
    let is_odd = |text: &str| {
        text.starts_with(is_odd_space)
            || text.split([':', '-']).skip(1).any(|rest| rest.starts_with(is_odd_space))
    };
    match value {
        Value::Object(fields) => fields.iter().any(|(key, value)| is_odd(key) || has_swallowed_space(value)),
        Value::Array(items) => items.iter().any(has_swallowed_space),
        Value::String(text) => !text.contains('\n') && is_odd(text),
        _ => false,
    }
}

/// Reads a file as UTF-8, or in the encoding that its byte-order mark gives.
fn text(path: &Path) -> io::Result<String> {
    let source: Box<dyn Read> = if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if source.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_FILE_BYTES {
        return Err(io::Error::other("the file is larger than 8 MiB; split it"));
    }
    let text =
        io::read_to_string(DecodeReaderBytes::new(&bytes[..])).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| {
        io::Error::other("the file is not UTF-8, nor UTF-16 with a byte-order mark; save it as UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// Text that starts like JSON may still be YAML, so it is parsed as YAML if it is not valid JSON.
fn parse(text: &str) -> Result<Vec<Document>, Unreadable> {
    if !text.trim_start().starts_with(['{', '[']) {
        return yaml_documents(text);
    }
    json_documents(text).or_else(|error| {
        let problem = format!("cannot read the JSON: {error}");
        yaml_documents(text).map_err(|_| Unreadable { line: Some(error.line() as u64), problem })
    })
}

fn json_documents(text: &str) -> serde_json::Result<Vec<Document>> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    let (mut documents, mut start, mut lines_before) = (Vec::new(), 0, 0);
    while documents.len() <= MAX_OBJECTS
        && let Some(value) = values.next().transpose()?
    {
        // serde_json keeps no positions, so get the lines from the YAML parser: nearly all JSON is YAML too.
        let source = &text[start..values.byte_offset()];
        let lines = yaml(source).ok().and_then(|mut lines| lines.pop());
        documents.push(Document { number: 0, value, lines, lines_before });
        (start, lines_before) = (values.byte_offset(), lines_before + source.matches('\n').count() as u64);
    }
    Ok(documents)
}

fn yaml_documents(text: &str) -> Result<Vec<Document>, Unreadable> {
    let values: Vec<Value> = yaml(text)?;
    let lines = yaml(text).ok().filter(|lines: &Vec<Lines>| lines.len() == values.len());
    let mut lines = lines.into_iter().flatten();
    Ok(values
        .into_iter()
        .map(|value| Document { number: 0, value, lines: lines.next(), lines_before: 0 })
        .collect())
}

fn yaml<T: DeserializeOwned>(text: &str) -> Result<Vec<T>, Unreadable> {
    let budget = serde_saphyr::budget! {
        max_nodes: MAX_YAML_NODES,
        max_events: 3 * MAX_YAML_NODES,
        max_documents: MAX_OBJECTS,
        max_total_scalar_bytes: MAX_YAML_TEXT_BYTES,
        enforce_alias_anchor_ratio: false,
    };
    let options = serde_saphyr::options! { budget: budget, with_snippet: false, emit_comments: false };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| Unreadable {
        line: error.location().map(|location| location.line()),
        problem: format!("cannot read the YAML: {}", error.render_with_formatter(&UserMessageFormatter)),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(2000) })]

        #[test]
        fn a_line_that_is_named_exists(text in r#"(a: |- |---\n|\n|  |&a |\*a|<<: |!!|\{\}|[\[\]{}",|#?1é\t]){0,12}"#) {
            let lines = match super::parse(&text) {
                Ok(documents) => documents.iter().map(|it| it.line_of(&api::Path::default().field("a"))).collect(),
                Err(unreadable) => vec![unreadable.line],
            };
            prop_assert!(lines.into_iter().flatten().all(|line| (1..=text.lines().count() as u64 + 1).contains(&line)));
        }
    }
}
