//! Finds the comparisons and literals that can't work. The API server lets most of them pass, because it does not know
//! the types of a driver's attributes, and the scheduler then fails on every device.

use api::Quantity;
use cel::common::ast::{Expr, LiteralValue, operators as op};

use super::syntax::{bindings, literal, nodes};
use super::{Reference, Section, Selector};

const RELATIONS: [(&str, &str); 6] = [
    (op::LESS, "<"),
    (op::LESS_EQUALS, "<="),
    (op::GREATER, ">"),
    (op::GREATER_EQUALS, ">="),
    (op::EQUALS, "=="),
    (op::NOT_EQUALS, "!="),
];
const COMPARING_METHODS: [&str; 3] = ["compareTo", "isLessThan", "isGreaterThan"];
const STRING_METHODS: [&str; 6] =
    ["contains", "startsWith", "endsWith", "matches", "lowerAscii", "upperAscii"];

#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Bool,
    Int,
    Text,
    Version,
    Quantity,
}

pub struct TypeError {
    pub problem: String,
    /// What should stand in place of the faulty part.
    pub suggestion: Option<String>,
}

/// An attribute or a capacity whose type is known.
struct Property<'a> {
    name: &'a str,
    source: String,
    its_type: Type,
}

/// A literal, or a call of `quantity` or `semver` on one.
struct Constant {
    text: String,
    its_type: Type,
}

impl Selector {
    /// `type_of` gives the types that are known.
    pub fn type_errors<'a>(&'a self, type_of: impl Fn(&Reference) -> Option<Type>) -> Vec<TypeError> {
        let bindings = bindings(&self.root);
        let property = |node| {
            let reference = Self::reference(node, &bindings)?;
            let (name, section) = (
                reference.name?,
                if reference.section == Section::Capacity { "capacity" } else { "attributes" },
            );
            Some(Property {
                name,
                source: format!("device.{section}['{}'].{name}", reference.domain),
                its_type: type_of(&reference)?,
            })
        };
        let check = |node: &'a Expr| {
            let Expr::Call(call) = node else { return None };
            let function = call.func_name.as_str();
            let operands =
                Vec::from_iter(call.target.as_deref().into_iter().chain(&call.args).map(|own| &own.expr));
            let relation = RELATIONS.iter().find(|(name, _)| *name == function).map(|(_, symbol)| *symbol);
            match (relation, &operands[..]) {
                (Some(symbol), [a, b]) if let Some(own) = property(a) => own.compared(symbol, constant(b)),
                (Some(symbol), [a, b]) => property(b)?.compared(&mirrored(symbol), constant(a)),
                (_, [a, Expr::List(list)]) if function == op::IN => {
                    list.elements.iter().find_map(|item| property(a)?.compared("==", constant(&item.expr)))
                }
                (_, [a, b]) if COMPARING_METHODS.contains(&function) => {
                    property(a)?.given(function, constant(b))
                }
                (_, [a, ..]) if STRING_METHODS.contains(&function) => {
                    let own = property(a).filter(|own| own.its_type != Type::Text)?;
                    Some(TypeError {
                        problem: format!(
                            "calls {function} on {}, which is {}",
                            own.name,
                            own.its_type.noun()
                        ),
                        suggestion: None,
                    })
                }
                _ => constant(node)?.error(),
            }
        };
        nodes(&self.root).filter_map(check).collect()
    }
}

fn mirrored(symbol: &str) -> String {
    if symbol.contains('<') { symbol.replace('<', ">") } else { symbol.replace('>', "<") }
}

fn constant(node: &Expr) -> Option<Constant> {
    let (text, its_type) = match node {
        Expr::Literal(LiteralValue::Boolean(value)) => (value.inner().to_string(), Type::Bool),
        Expr::Literal(LiteralValue::Int(value)) => (value.inner().to_string(), Type::Int),
        Expr::Literal(LiteralValue::Double(value)) => (value.inner().to_string(), Type::Int),
        Expr::Literal(LiteralValue::String(value)) => (value.inner().into(), Type::Text),
        Expr::Call(call) if let [only] = &call.args[..] => {
            let its_type = [("quantity", Type::Quantity), ("semver", Type::Version)]
                .into_iter()
                .find(|(name, _)| *name == call.func_name)?
                .1;
            (literal(&only.expr)?.into(), its_type)
        }
        _ => return None,
    };
    Some(Constant { text, its_type })
}

impl Property<'_> {
    /// Checks `self <symbol> other`.
    fn compared(&self, symbol: &str, other: Option<Constant>) -> Option<TypeError> {
        let (name, noun, source) = (self.name, self.its_type.noun(), &self.source);
        let has_methods = [Type::Quantity, Type::Version].contains(&self.its_type);
        let problem = match &other {
            _ if has_methods && symbol.contains(['<', '>']) => {
                format!("uses {symbol} on {name}, but {noun} has no such operator")
            }
            Some(other) if other.its_type != self.its_type => {
                format!("compares {name}, which is {noun}, with {}", other.its_type.noun())
            }
            _ => return None,
        };
        let suggestion = other.and_then(|other| self.value_from(&other)).map(|value| match has_methods {
            true => format!("{source}.compareTo({value}) {symbol} 0"),
            false => format!("{source} {symbol} {value}"),
        });
        Some(TypeError { problem, suggestion })
    }

    /// Checks `self.method(other)`.
    fn given(&self, method: &str, other: Option<Constant>) -> Option<TypeError> {
        let (name, noun) = (self.name, self.its_type.noun());
        if ![Type::Quantity, Type::Version].contains(&self.its_type) {
            return Some(TypeError {
                problem: format!("calls {method} on {name}, which is {noun}; use an operator such as >="),
                suggestion: None,
            });
        }
        let other = other.filter(|other| other.its_type != self.its_type)?;
        Some(TypeError {
            problem: format!("compares {name}, which is {noun}, with {}", other.its_type.noun()),
            suggestion: self.value_from(&other).map(|value| format!("{}.{method}({value})", self.source)),
        })
    }

    /// The constant as a value of this property's type. Nobody means a GPU with 80 bytes, and one with 80 GB has less than 80Gi.
    fn value_from(&self, other: &Constant) -> Option<String> {
        let is_gigabytes = self.name.to_lowercase().ends_with("memory")
            && other.text.parse::<f64>().is_ok_and(|number| number < 1024.0);
        self.its_type.source_of(&format!("{}{}", other.text, if is_gigabytes { "G" } else { "" }))
    }
}

impl Constant {
    fn error(&self) -> Option<TypeError> {
        let text = &self.text;
        let problem = match self.its_type {
            Type::Quantity => format!("has quantity({text:.40?}), but {}", text.parse::<Quantity>().err()?),
            Type::Version => text.parse::<semver::Version>().err().map(|_| {
                format!("has semver({text:.40?}), but a version has three numbers with no leading zeros")
            })?,
            _ => return None,
        };
        Some(TypeError { problem, suggestion: self.its_type.source_of(text) })
    }
}

impl Type {
    fn noun(self) -> &'static str {
        match self {
            Self::Bool => "true or false",
            Self::Int => "a number",
            Self::Text => "a string",
            Self::Version => "a version",
            Self::Quantity => "a quantity",
        }
    }

    /// The CEL for the value of this type that a text most likely means.
    fn source_of(self, text: &str) -> Option<String> {
        let text = text.trim();
        match self {
            Self::Bool => text.to_lowercase().parse::<bool>().ok().map(|value| value.to_string()),
            Self::Int => text.parse::<i64>().ok().map(|value| value.to_string()),
            Self::Text => (!text.contains(['\'', '\\'])).then(|| format!("'{text}'")),
            Self::Version => {
                let parts: Vec<u64> = text
                    .trim_start_matches('v')
                    .split('.')
                    .map(|part| part.parse().ok())
                    .collect::<Option<_>>()?;
                let part = |at: usize| parts.get(at).copied().unwrap_or(0);
                (parts.len() <= 3).then(|| format!("semver('{}.{}.{}')", part(0), part(1), part(2)))
            }
            Self::Quantity => {
                let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
                let letter = unit.get(..1).unwrap_or_default().to_uppercase();
                let meant =
                    format!("{}{letter}{}", number.trim(), if unit.contains(['i', 'I']) { "i" } else { "" });
                let valid =
                    [text.into(), meant].into_iter().find(|own: &String| own.parse::<Quantity>().is_ok());
                valid.map(|own| format!("quantity('{own}')"))
            }
        }
    }
}
