//! CEL values, and the functions on them. An error explains why an expression can't be evaluated.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::rc::Rc;

use api::Quantity;
use cel::common::ast::operators as op;
use semver::Version;

use super::{Property, Section, Subject};

#[derive(Clone)]
pub enum Value<'a> {
    Bool(bool),
    Int(i64),
    Text(Cow<'a, str>),
    Version(Version),
    Quantity(Quantity),
    List(Rc<[Value<'a>]>),
    /// `device`
    Device(&'a Subject),
    /// `device.attributes`
    Section(&'a Subject, Section),
    /// `device.attributes['gpu.nvidia.com']`. Every domain exists, if only as an empty one.
    Domain(&'a Subject, Section, &'a str),
}

pub type Outcome<'a> = Result<Value<'a>, String>;

impl<'a> Value<'a> {
    pub fn as_bool(&self) -> Result<bool, String> {
        if let Self::Bool(value) = self {
            Ok(*value)
        } else {
            Err("a condition is neither true nor false".into())
        }
    }

    pub fn has(&self, name: &str) -> Outcome<'a> {
        match self {
            Self::Domain(device, section, domain) => {
                Ok(Self::Bool(device.get(*section, (domain, name)).is_some()))
            }
            _ => Err(unsupported(&format!("testing for {name}"))),
        }
    }

    pub fn member(&self, name: &'a str) -> Outcome<'a> {
        match (self, name) {
            (Self::Device(device), "driver") => Ok(Self::Text(device.driver.as_str().into())),
            (Self::Device(device), "allowMultipleAllocations") => Ok(Self::Bool(device.is_shareable)),
            (Self::Device(device), _) if let Some(section) = Section::named(name) => {
                Ok(Self::Section(device, section))
            }
            (Self::Section(device, section), _) => Ok(Self::Domain(device, *section, name)),
            (Self::Domain(device, section, domain), _) => match device.get(*section, (domain, name)) {
                Some(Property::Bool(value)) => Ok(Self::Bool(*value)),
                Some(Property::Int(value)) => Ok(Self::Int(*value)),
                Some(Property::Text(value)) => Ok(Self::Text(value.as_str().into())),
                Some(Property::Version(value)) => Ok(Self::Version(value.clone())),
                Some(Property::Quantity(value)) => Ok(Self::Quantity(*value)),
                Some(Property::Unreadable) => Err(unsupported(&format!("the value of {domain}/{name}"))),
                None => Err(format!(
                    "the device has no {} {domain}/{name}, which is an error to the scheduler too; correct the name, or test it with has()",
                    section.noun()
                )),
            },
            _ => Err(unsupported(&format!("the field {name}"))),
        }
    }
}

/// Applies a function or an operator. A method's receiver is the first argument.
pub fn call<'a>(function: &str, arguments: &[Value<'a>]) -> Outcome<'a> {
    use Value::{Bool, Int, List, Text};

    let number = |part: u64| i64::try_from(part).map(Int).map_err(|error| error.to_string());
    let order = |a, b| compare(a, b).ok_or_else(|| unsupported("comparing values of these types"));
    Ok(match (function, arguments) {
        (op::LOGICAL_NOT, [Bool(value)]) => Bool(!value),
        (op::EQUALS, [a, b]) => Bool(order(a, b)?.is_eq()),
        (op::NOT_EQUALS, [a, b]) => Bool(order(a, b)?.is_ne()),
        (op::LESS, [a @ (Int(_) | Text(_)), b]) => Bool(order(a, b)?.is_lt()),
        (op::LESS_EQUALS, [a @ (Int(_) | Text(_)), b]) => Bool(order(a, b)?.is_le()),
        (op::GREATER, [a @ (Int(_) | Text(_)), b]) => Bool(order(a, b)?.is_gt()),
        (op::GREATER_EQUALS, [a @ (Int(_) | Text(_)), b]) => Bool(order(a, b)?.is_ge()),
        (op::IN, [item, List(list)]) => Bool(
            list.iter()
                .try_fold(false, |found, other| order(item, other).map(|order| found || order.is_eq()))?,
        ),
        ("compareTo", [a @ (Value::Quantity(_) | Value::Version(_)), b]) => Int(order(a, b)? as i64),
        ("isLessThan", [a @ (Value::Quantity(_) | Value::Version(_)), b]) => Bool(order(a, b)?.is_lt()),
        ("isGreaterThan", [a @ (Value::Quantity(_) | Value::Version(_)), b]) => Bool(order(a, b)?.is_gt()),
        ("quantity", [Text(text)]) => {
            Value::Quantity(text.parse().map_err(|rule| format!("{text:?}: {rule}"))?)
        }
        ("semver", [Text(text)]) => Value::Version(
            text.parse().map_err(|_| format!("{text:?} is no version of three parts, as in 8.0.0"))?,
        ),
        ("major", [Value::Version(version)]) => number(version.major)?,
        ("minor", [Value::Version(version)]) => number(version.minor)?,
        ("patch", [Value::Version(version)]) => number(version.patch)?,
        ("lowerAscii", [Text(text)]) => Text(text.to_ascii_lowercase().into()),
        ("upperAscii", [Text(text)]) => Text(text.to_ascii_uppercase().into()),
        ("contains", [Text(text), Text(part)]) => Bool(text.contains(&**part)),
        ("startsWith", [Text(text), Text(part)]) => Bool(text.starts_with(&**part)),
        ("endsWith", [Text(text), Text(part)]) => Bool(text.ends_with(&**part)),
        _ => return Err(unsupported(&format!("this use of {}", function.trim_matches(['_', '@'])))),
    })
}

/// Returns `None` for values of different types, since the scheduler treats some such pairs as unequal and others as an
/// error.
fn compare(a: &Value, b: &Value) -> Option<Ordering> {
    match (a, b) {
        (Value::Bool(a), Value::Bool(b)) => Some(a.cmp(b)),
        (Value::Int(a), Value::Int(b)) => Some(a.cmp(b)),
        (Value::Text(a), Value::Text(b)) => Some(a.cmp(b)),
        (Value::Version(a), Value::Version(b)) => Some(a.cmp_precedence(b)),
        (Value::Quantity(a), Value::Quantity(b)) => Some(a.cmp(b)),
        _ => None,
    }
}

pub fn unsupported(what: &str) -> String {
    format!("{what} cannot be evaluated by this command; see the pod's events")
}
