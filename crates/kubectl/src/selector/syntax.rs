//! Finds things in a parsed expression.

use std::collections::HashMap;

use cel::common::ast::operators::INDEX;
use cel::common::ast::{Expr, LiteralValue};

/// Every node, from left to right. A long chain of operators is a deep tree, so this does not recurse.
pub fn nodes(root: &Expr) -> impl Iterator<Item = &Expr> {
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

pub fn literal(node: &Expr) -> Option<&str> {
    if let Expr::Literal(LiteralValue::String(text)) = node { Some(text.inner()) } else { None }
}

pub fn arguments<'a>(node: &'a Expr, function: &str) -> Option<Vec<&'a Expr>> {
    let Expr::Call(call) = node else { return None };
    (call.func_name == function).then(|| call.args.iter().map(|argument| &argument.expr).collect())
}

/// The two parts of `owner.name` or `owner['name']`.
pub fn member(node: &Expr) -> Option<(&Expr, &str)> {
    if let Expr::Select(select) = node {
        return Some((&select.operand.expr, &select.field));
    }
    let [owner, key] = arguments(node, INDEX)?[..] else { return None };
    Some((owner, literal(key)?))
}

pub fn device_field(node: &Expr) -> Option<&str> {
    let (owner, name) = member(node)?;
    matches!(owner, Expr::Ident(variable) if variable == "device").then_some(name)
}

/// The value that `cel.bind` gives to each variable. It is `None` if the name is bound more than once.
pub type Bindings<'a> = HashMap<&'a str, Option<&'a Expr>>;

pub fn bindings(root: &Expr) -> Bindings<'_> {
    let mut bindings = Bindings::new();
    for arguments in nodes(root).filter_map(|node| arguments(node, "bind")) {
        if let [Expr::Ident(name), value, _] = arguments[..] {
            bindings.entry(name).and_modify(|earlier| *earlier = None).or_insert(Some(value));
        }
    }
    bindings
}
