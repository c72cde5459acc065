//! The CEL expressions with which claims and classes select devices.
//!
//! The `cel` crate parses them. They are evaluated here, because the variable and most functions are
//! Kubernetes' own, and because whatever is not known to behave as in the scheduler has to give no answer.

mod evaluate;
mod subject;
#[cfg(test)]
mod tests;
mod value;

use std::cell::RefCell;
use std::collections::HashMap;

use cel::common::ast::operators::{EQUALS, INDEX};
use cel::common::ast::{Expr, LiteralValue};
use cel::parser::PrattParser;
use regex::{Regex, RegexBuilder};

pub use subject::{Property, Section, Subject, qualified};

/// The API server's limit.
const MAX_EXPRESSION_BYTES: usize = 10 * 1024;
const MAX_PATTERN_PROGRAM_BYTES: usize = 256 * 1024;

pub struct Selector {
    root: Expr,
    /// The arguments of `matches` so far. `None` for one that does not compile.
    patterns: RefCell<HashMap<String, Option<Regex>>>,
}

/// `device.<section>['<domain>'].<name>`, or only the start of that.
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
        Ok(Self { root, patterns: RefCell::default() })
    }

    /// Whether it selects a device, or why that can't be told.
    pub fn selects(&self, device: &Subject) -> Result<bool, String> {
        evaluate::evaluate(self, device)
    }

    /// Its field names and strings. Only an attribute or a capacity with such a name can affect its result.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        nodes(&self.root).filter_map(|node| member(node).map(|(_, name)| name).or(literal(node)))
    }

    /// The domains, attributes and capacities that it spells out.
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

    /// The names that it compares `device.driver` with.
    pub fn drivers(&self) -> impl Iterator<Item = &str> {
        nodes(&self.root).filter_map(|node| {
            let sides = arguments(node, EQUALS)?;
            let is_about_driver = sides.iter().any(|side| device_field(side) == Some("driver"));
            sides.into_iter().find_map(literal).filter(|_| is_about_driver)
        })
    }

    fn is_match(&self, text: &str, pattern: &str) -> Option<bool> {
        let compile = || RegexBuilder::new(pattern).size_limit(MAX_PATTERN_PROGRAM_BYTES).build().ok();
        Some(
            self.patterns.borrow_mut().entry(pattern.into()).or_insert_with(compile).as_ref()?.is_match(text),
        )
    }
}

/// Every node, from left to right. A long chain of operators is a deep tree, so this does not recurse.
fn nodes(root: &Expr) -> impl Iterator<Item = &Expr> {
    let mut stack = vec![root];
    std::iter::from_fn(move || {
        let node = stack.pop()?;
        let children = match node {
            Expr::Call(call) => call.target.as_deref().into_iter().chain(&call.args).collect(),
            Expr::Select(select) => vec![&*select.operand],
            Expr::List(list) => list.elements.iter().collect(),
            Expr::Comprehension(fold) => {
                vec![&fold.iter_range, &fold.accu_init, &fold.loop_cond, &fold.loop_step, &fold.result]
            }
            _ => Vec::new(),
        };
        stack.extend(children.into_iter().rev().map(|child| &child.expr));
        Some(node)
    })
}

fn literal(node: &Expr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = node { Some(text.inner()) } else { None }
}

fn arguments<'a>(node: &'a Expr, function: &str) -> Option<Vec<&'a Expr>> {
    let Expr::Call(call) = node else { return None };
    (call.func_name == function).then(|| call.args.iter().map(|argument| &argument.expr).collect())
}

/// The two parts of `owner.name` or `owner['name']`.
fn member(node: &Expr) -> Option<(&Expr, &str)> {
    if let Expr::Select(select) = node {
        return Some((&select.operand.expr, &select.field));
    }
    let [owner, key] = arguments(node, INDEX)?[..] else { return None };
    Some((owner, literal(key)?))
}

fn device_field(node: &Expr) -> Option<&str> {
    let (owner, name) = member(node)?;
    matches!(owner, Expr::Ident(variable) if variable == "device").then_some(name)
}
