//! A field of a document, and the collector of findings about one object.

use std::collections::BTreeSet;

use api::{Mistake, Path, closest};
use serde::Serialize;
use serde_json::Value;

/// How many requests, constraints, configs and selectors Kubernetes allows in one list.
const MAX_LIST_LENGTH: usize = 32;

/// A value, which is null if it is missing, and its path.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    pub path: Path,
}

impl<'a> Field<'a> {
    pub fn get(&self, name: &str) -> Self {
        Self { value: &self.value[name], path: self.path.field(name) }
    }

    pub fn items(&self) -> impl Iterator<Item = Self> + use<'a> {
        let (items, path) = (self.value.as_array().into_iter().flatten(), self.path.clone());
        items.enumerate().map(move |(index, value)| Self { value, path: path.index(index) })
    }

    pub fn expected(&self, allowed: &str) -> Mistake {
        Mistake::expected(self.path.clone(), self.value, allowed)
    }

    pub fn mistake(&self, problem: impl Into<String>) -> Mistake {
        Mistake::new(self.path.clone(), problem)
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

pub struct Check<'a> {
    /// The DeviceClasses that the files define. Their names are not reported as misspellings.
    pub classes: &'a BTreeSet<&'a str>,
    pub found: Vec<(Severity, Mistake)>,
}

impl<'a> Check<'a> {
    pub fn new(classes: &'a BTreeSet<&'a str>) -> Self {
        Self { classes, found: Vec::new() }
    }

    pub fn error(&mut self, mistake: Mistake) {
        self.found.push((Severity::Error, mistake));
    }

    pub fn warning(&mut self, mistake: Mistake) {
        // Skip a repeated warning, since a selector often uses the same name several times.
        let found = (Severity::Warning, mistake);
        if self.found.last() != Some(&found) {
            self.found.push(found);
        }
    }

    /// Returns the `known` fields of an object, which may itself be missing. Kubernetes keeps adding fields, so an
    /// unknown field is an error only if it resembles a known one.
    pub fn fields<'v, const N: usize>(&mut self, node: &Field<'v>, known: [&str; N]) -> [Field<'v>; N] {
        if !node.value.is_null() && !node.value.is_object() {
            self.error(node.expected("an object"));
        }
        let names = node.value.as_object().into_iter().flat_map(|object| object.keys());
        for name in names.filter(|name| !known.contains(&name.as_str())) {
            if let Some(meant) = closest(name, known) {
                self.error(node.get(name).mistake("is an unknown field").suggesting(Some(meant)));
            }
        }
        known.map(|name| node.get(name))
    }

    /// The items of a list, which may be missing.
    pub fn list<'v>(&mut self, node: &Field<'v>) -> Vec<Field<'v>> {
        if !node.value.is_null() && node.value.as_array().is_none_or(|list| list.len() > MAX_LIST_LENGTH) {
            self.error(node.expected(&format!("a list of at most {MAX_LIST_LENGTH} items")));
        }
        node.items().take(MAX_LIST_LENGTH).collect()
    }

    /// Returns a required name. The length limit is that of a DNS subdomain, the longest name that Kubernetes allows.
    pub fn name<'v>(&mut self, node: &Field<'v>) -> Option<&'v str> {
        let name = node.value.as_str().filter(|name| (1..=253).contains(&name.len()));
        if name.is_none() {
            self.error(node.expected("a name"));
        }
        name
    }
}
