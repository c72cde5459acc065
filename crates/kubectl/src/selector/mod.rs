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
mod types;
mod value;

use cel::common::ast::Expr;
use cel::common::ast::operators::{CONDITIONAL, EQUALS, LOGICAL_AND, LOGICAL_OR, OPT_INDEX, OPT_SELECT};
use cel::parser::PrattParser;

use self::patterns::Patterns;
use self::syntax::{Bindings, arguments, bindings, device_field, literal, member, nodes};

pub use subject::{Property, Section, Subject, qualified};
pub use types::Type;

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
        let bindings = bindings(&self.root);
        nodes(&self.root)
            .filter_map(move |node| Self::domain(node).or_else(|| Self::reference(node, &bindings)))
    }

    /// The attributes and capacities that a device must have to match, each with the string that it must equal, if any.
    pub fn requirements(&self) -> Vec<(Reference<'_>, Option<&str>)> {
        let (bindings, mut open, mut found) = (bindings(&self.root), vec![&self.root], Vec::new());
        let may_skip_a_part = |node: &Expr| match node {
            Expr::Select(select) => select.test,
            Expr::Call(call) => [LOGICAL_AND, LOGICAL_OR, CONDITIONAL, OPT_SELECT, OPT_INDEX, "bind"]
                .contains(&call.func_name.as_str()),
            other => matches!(other, Expr::Comprehension(_)),
        };
        while let Some(condition) = open.pop() {
            if let Some(parts) = arguments(condition, LOGICAL_AND) {
                open.extend(parts.into_iter().rev());
            } else if let Some(parts) = arguments(condition, "bind") {
                open.extend(parts.last());
            } else if !nodes(condition).any(may_skip_a_part) {
                let sides = arguments(condition, EQUALS).unwrap_or_default();
                let value = |node| {
                    sides
                        .iter()
                        .copied()
                        .find_map(literal)
                        .filter(|_| sides.iter().any(|side| std::ptr::eq(*side, node)))
                };
                found.extend(
                    nodes(condition)
                        .filter_map(|node| Some((Self::reference(node, &bindings)?, value(node)))),
                );
            }
        }
        found
    }

    /// The domain that a node such as `device.attributes['gpu.nvidia.com']` names.
    fn domain(node: &Expr) -> Option<Reference<'_>> {
        let (section, domain) = member(node)?;
        Some(Reference { section: Section::named(device_field(section)?)?, domain, name: None })
    }

    /// The attribute or capacity that a node reads, also through a variable that `cel.bind` has set to its domain.
    fn reference<'a>(node: &'a Expr, bindings: &Bindings<'a>) -> Option<Reference<'a>> {
        let (owner, name) = member(node)?;
        let owner =
            if let Expr::Ident(variable) = owner { (*bindings.get(variable.as_str())?)? } else { owner };
        Some(Reference { name: Some(name), ..Self::domain(owner)? })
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
