//! The CEL expressions with which claims and classes select devices.
//!
//! The `cel` crate only parses them. This module evaluates them, because the `device` variable and most functions are
//! specific to Kubernetes, and because anything not known to behave as in the scheduler must give an error, not a
//! guess.

mod evaluate;
mod patterns;
mod subject;
mod syntax;
#[cfg(test)]
mod tests;
mod value;

use cel::common::ast::Expr;
use cel::common::ast::operators::EQUALS;
use cel::parser::PrattParser;

use self::patterns::Patterns;
use self::syntax::{arguments, device_field, literal, member, nodes};

pub use subject::{Property, Section, Subject, qualified};

/// The API server's limit.
const MAX_EXPRESSION_BYTES: usize = 10 * 1024;

pub struct Selector {
    root: Expr,
    patterns: Patterns,
}

/// A use of `device.<section>['<domain>'].<name>`, with or without the name.
pub struct Reference<'a> {
    pub section: Section,
    pub domain: &'a str,
    pub name: Option<&'a str>,
}

impl Selector {
    pub fn parse(source: &str) -> Result<Self, String> {
        if source.len() > MAX_EXPRESSION_BYTES {
            return Err("it is longer than the 10 KiB that Kubernetes allows".into());
        }
        let parser = PrattParser::new().enable_optional_syntax(true).enable_ident_escape_syntax(true);
        let root = parser.parse(source).map(|root| root.expr).map_err(|errors| {
            let first = errors.errors.iter().take(1);
            first
                .map(|error| format!("at {}:{}: {}", error.pos.0, error.pos.1, error.msg))
                .collect::<String>()
        })?;
        Ok(Self { root, patterns: Patterns::default() })
    }

    /// Returns whether the selector matches a device, or the reason why that can't be determined.
    pub fn selects(&self, device: &Subject) -> Result<bool, String> {
        evaluate::evaluate(&self.root, &self.patterns, device)
    }

    /// The selector's field names and strings. Only an attribute or a capacity with such a name can affect its result.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        nodes(&self.root).filter_map(|node| member(node).map(|(_, name)| name).or(literal(node)))
    }

    /// The domains, attributes and capacities that the selector names literally.
    pub fn references(&self) -> impl Iterator<Item = Reference<'_>> {
        fn domain(node: &Expr) -> Option<Reference<'_>> {
            let (section, domain) = member(node)?;
            Some(Reference { section: Section::named(device_field(section)?)?, domain, name: None })
        }
        nodes(&self.root).filter_map(|node| {
            domain(node).or_else(|| {
                let (owner, name) = member(node)?;
                Some(Reference { name: Some(name), ..domain(owner)? })
            })
        })
    }

    /// The names that the selector compares `device.driver` with.
    pub fn drivers(&self) -> impl Iterator<Item = &str> {
        nodes(&self.root).filter_map(|node| {
            let sides = arguments(node, EQUALS)?;
            let is_about_driver = sides.iter().any(|side| device_field(side) == Some("driver"));
            sides.into_iter().find_map(literal).filter(|_| is_about_driver)
        })
    }
}
