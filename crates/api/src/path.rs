//! Where a value is in a document.

use std::fmt;

/// A field path, such as `spec.devices.config[0].opaque`. The default is the document's root.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Path(Vec<Step>);

/// One level of a [`Path`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Into an object.
    Field(String),
    /// Into a list.
    Index(usize),
}

impl Path {
    /// The path of a field of this object.
    pub fn field(&self, name: &str) -> Self {
        self.join(&Self(vec![Step::Field(name.into())]))
    }

    /// The path of an element of this list.
    pub fn index(&self, index: usize) -> Self {
        self.join(&Self(vec![Step::Index(index)]))
    }

    /// This path, and then `rest`.
    pub fn join(&self, rest: &Self) -> Self {
        Self([self.steps(), rest.steps()].concat())
    }

    /// The path's steps, outermost first.
    pub fn steps(&self) -> &[Step] {
        &self.0
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain =
            |name: &str| (1..64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric());
        self.0.iter().enumerate().try_for_each(|(depth, step)| match step {
            Step::Field(name) if is_plain(name) => write!(f, "{}{name}", if depth == 0 { "" } else { "." }),
            Step::Field(name) => write!(f, "[{}]", crate::text::quote(&name.as_str().into())),
            Step::Index(index) => write!(f, "[{index}]"),
        })
    }
}
