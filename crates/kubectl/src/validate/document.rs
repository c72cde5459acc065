//! One YAML or JSON document of a file.

use serde_json::Value;

use super::lines::Lines;

pub struct Document {
    /// The position among the file's non-empty documents, counted from 1.
    pub number: usize,
    pub value: Value,
    pub lines: Option<Lines>,
    /// How many of the file's lines precede the text that `lines` describes.
    pub lines_before: u64,
}

impl Document {
    pub fn line_of(&self, path: &api::Path) -> Option<u64> {
        Some(self.lines_before + self.lines.as_ref()?.find(path))
    }
}
