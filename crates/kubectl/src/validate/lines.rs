//! Maps each field of a document to its line number.

use std::collections::BTreeMap;
use std::fmt;

use api::{Path, Step};
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_saphyr::Spanned;

/// The line on which a value starts, or the line of its key if it has one.
pub struct Lines {
    line: u64,
    children: Children,
}

#[derive(Default)]
struct Children {
    fields: BTreeMap<String, Lines>,
    items: Vec<Lines>,
}

impl Lines {
    /// Returns a field's line. For a missing field, returns the line of its nearest existing parent.
    pub fn find(&self, path: &Path) -> u64 {
        let mut nearest = self;
        for step in path.steps() {
            let child = match step {
                Step::Field(name) => nearest.children.fields.get(name),
                Step::Index(index) => nearest.children.items.get(*index),
            };
            let Some(child) = child else { break };
            nearest = child;
        }
        nearest.line
    }
}

impl<'de> Deserialize<'de> for Lines {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let spanned = Spanned::deserialize(deserializer)?;
        Ok(Self { line: spanned.defined.line(), children: spanned.value })
    }
}

impl<'de> Deserialize<'de> for Children {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

macro_rules! scalars_have_no_children {
    ($($visit:ident($($scalar:ty)?)),*) => {
        $(fn $visit<E: Error>(self $(, _: $scalar)?) -> Result<Self, E> {
            Ok(self)
        })*
    };
}

impl<'de> Visitor<'de> for Children {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    scalars_have_no_children!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.items.push(item);
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, children)) = fields.next_entry::<Spanned<String>, _>()? {
            self.fields.insert(key.value, Lines { line: key.defined.line(), children });
        }
        Ok(self)
    }
}
