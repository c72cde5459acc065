//! The regular expressions that a selector has passed to `matches`, each compiled once.

use std::cell::RefCell;
use std::collections::HashMap;

use regex::{Regex, RegexBuilder};

const MAX_PROGRAM_BYTES: usize = 256 * 1024;

#[derive(Default)]
pub struct Patterns(RefCell<HashMap<String, Option<Regex>>>);

impl Patterns {
    /// Returns `None` if the pattern does not compile.
    pub fn is_match(&self, text: &str, pattern: &str) -> Option<bool> {
        let compile = || RegexBuilder::new(pattern).size_limit(MAX_PROGRAM_BYTES).build().ok();
        Some(self.0.borrow_mut().entry(pattern.into()).or_insert_with(compile).as_ref()?.is_match(text))
    }
}
