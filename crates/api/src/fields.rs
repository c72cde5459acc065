//! Reads JSON strictly, and continues after a mistake so that all mistakes are reported together.

use std::cell::RefCell;

use serde_json::{Map, Value};

use crate::text::{one_of, quote};
use crate::{Mistake, Path, closest};

/// A JSON value (null if missing), its path, and the list that collects mistakes.
pub struct Field<'a> {
    pub value: &'a Value,
    pub path: Path,
    mistakes: &'a RefCell<Vec<Mistake>>,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value, mistakes: &'a RefCell<Vec<Mistake>>) -> Self {
        Self { value, path: Path::default(), mistakes }
    }

    pub fn get(&self, name: &str) -> Self {
        Self { value: &self.value[name], path: self.path.field(name), mistakes: self.mistakes }
    }

    pub fn present(self) -> Option<Self> {
        (!self.value.is_null()).then_some(self)
    }

    pub fn report(&self, problem: impl Into<String>) {
        self.mistakes.borrow_mut().push(Mistake::new(self.path.clone(), problem));
    }

    pub fn reject(&self, allowed: &str, suggestion: Option<&str>) {
        let mistake = Mistake::expected(self.path.clone(), self.value, allowed);
        self.mistakes.borrow_mut().push(mistake.suggesting(suggestion));
    }

    /// Converts the value with `read`. If that fails, records a mistake that says what is `allowed`.
    pub fn read<T>(&self, allowed: &str, read: impl FnOnce(&'a Value) -> Option<T>) -> Option<T> {
        read(self.value).or_else(|| {
            self.reject(allowed, None);
            None
        })
    }

    /// The choice that the value names. A misspelling is reported and then treated as the closest choice, so
    /// that decoding can continue.
    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Option<T> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        let meant = self.value.as_str().and_then(|text| closest(text, names.iter().copied()));
        if meant.is_none() || meant != self.value.as_str() {
            self.reject(&one_of(&names), meant);
        }
        choices.iter().find(|(name, _)| Some(*name) == meant).map(|(_, choice)| *choice)
    }

    pub fn object(&self) -> Option<&'a Map<String, Value>> {
        self.read("an object", Value::as_object)
    }

    /// The `known` fields of an object. Any other field is a mistake, unless it is null.
    pub fn fields<const N: usize>(&self, known: [&str; N]) -> Option<[Self; N]> {
        let unknown =
            self.object()?.iter().filter(|(name, value)| !known.contains(&name.as_str()) && !value.is_null());
        for (name, value) in unknown {
            let problem =
                format!("is an unknown field, with the value {}; use {}", quote(value), one_of(&known));
            let mistake = Mistake::new(self.path.field(name), problem).suggesting(closest(name, known));
            self.mistakes.borrow_mut().push(mistake);
        }
        Some(known.map(|name| self.get(name)))
    }
}
