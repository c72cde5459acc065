//! Evaluates a CEL expression, including variables and the forms that don't evaluate all of their arguments.

use cel::common::ast::{CallExpr, ComprehensionExpr, Expr, LiteralValue, operators as op};

use super::patterns::Patterns;
use super::subject::Subject;
use super::syntax::literal;
use super::value::{Outcome, Value, call, unsupported};

/// Limits on an evaluation: nested loops take exponential time, and nested calls use up the stack.
const MAX_STEPS: usize = 10_000;
const MAX_DEPTH: usize = 64;

struct Evaluation<'a> {
    patterns: &'a Patterns,
    /// The variables in scope, innermost last. A loop's accumulator may hold an error, which a later iteration can
    /// overrule.
    variables: Vec<(&'a str, Outcome<'a>)>,
    steps: usize,
    depth: usize,
}

pub fn evaluate(root: &Expr, patterns: &Patterns, device: &Subject) -> Result<bool, String> {
    let variables = vec![("device", Ok(Value::Device(device)))];
    Evaluation { patterns, variables, steps: 0, depth: 0 }.value(root)?.as_bool()
}

impl<'a> Evaluation<'a> {
    fn value(&mut self, node: &'a Expr) -> Outcome<'a> {
        self.check_size()?;
        (self.steps, self.depth) = (self.steps + 1, self.depth + 1);
        let outcome = self.node(node);
        self.depth -= 1;
        outcome
    }

    fn check_size(&self) -> Result<(), String> {
        if self.steps < MAX_STEPS && self.depth < MAX_DEPTH {
            Ok(())
        } else {
            Err(unsupported("so large an expression"))
        }
    }

    fn node(&mut self, node: &'a Expr) -> Outcome<'a> {
        match node {
            Expr::Literal(LiteralValue::Boolean(value)) => Ok(Value::Bool(*value.inner())),
            Expr::Literal(LiteralValue::Int(value)) => Ok(Value::Int(*value.inner())),
            Expr::Literal(LiteralValue::String(value)) => Ok(Value::Text(value.inner().into())),
            Expr::Ident(name) => match self.variables.iter().rfind(|(known, _)| known == name) {
                Some((_, outcome)) => outcome.clone(),
                None => Err(unsupported(&format!("the name {name}"))),
            },
            Expr::List(list) if list.optional_indices.is_empty() => list
                .elements
                .iter()
                .map(|item| self.value(&item.expr))
                .collect::<Result<_, _>>()
                .map(Value::List),
            Expr::Select(select) if select.test => self.value(&select.operand.expr)?.has(&select.field),
            Expr::Select(select) => self.value(&select.operand.expr)?.member(&select.field),
            Expr::Call(call) => self.call(call),
            Expr::Comprehension(fold) if fold.iter_var2.is_none() => self.fold(fold),
            _ => Err(unsupported("this kind of literal")),
        }
    }

    /// Evaluates a call. Map keys must be literals, since devices keep only the properties that `Selector::words`
    /// finds.
    fn call(&mut self, node: &'a CallExpr) -> Outcome<'a> {
        let arguments: Vec<_> =
            node.target.as_deref().into_iter().chain(&node.args).map(|it| &it.expr).collect();
        match (node.func_name.as_str(), &arguments[..]) {
            (op::LOGICAL_AND, [a, b]) => self.either(false, a, b),
            (op::LOGICAL_OR, [a, b]) => self.either(true, a, b),
            (op::CONDITIONAL, [condition, a, b]) => {
                let branch = if self.value(condition)?.as_bool()? { a } else { b };
                self.value(branch)
            }
            (op::NOT_STRICTLY_FALSE, [a]) => {
                Ok(Value::Bool(!matches!(self.value(a), Ok(Value::Bool(false)))))
            }
            (op::INDEX, [owner, key]) if let Some(key) = literal(key) => self.value(owner)?.member(key),
            (op::IN, [key, owner]) if let Some(key) = literal(key) => match self.value(owner)? {
                list @ Value::List(_) => call(op::IN, &[Value::Text(key.into()), list]),
                owner => owner.has(key),
            },
            ("bind", [Expr::Ident(library), Expr::Ident(name), value, body]) if library == "cel" => {
                let value = self.value(value);
                self.with([(name, value)], body)
            }
            ("matches", [text, pattern]) if let Some(pattern) = literal(pattern) => {
                let Value::Text(text) = self.value(text)? else {
                    return Err(unsupported("this use of matches"));
                };
                self.patterns
                    .is_match(&text, pattern)
                    .map(Value::Bool)
                    .ok_or_else(|| unsupported("this pattern"))
            }
            (function, _) => {
                call(function, &arguments.iter().map(|it| self.value(it)).collect::<Result<Vec<_>, _>>()?)
            }
        }
    }

    /// Evaluates `&&` or `||`. In CEL, a `decisive` operand on either side overrules an error on the other.
    fn either(&mut self, decisive: bool, a: &'a Expr, b: &'a Expr) -> Outcome<'a> {
        let mut outcome = Ok(Value::Bool(!decisive));
        for operand in [a, b] {
            match self.value(operand).and_then(|value| value.as_bool()) {
                Ok(value) if value == decisive => return Ok(Value::Bool(decisive)),
                Ok(_) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome
    }

    /// Evaluates a comprehension, which is what the parser expands `exists` and `all` into.
    fn fold(&mut self, fold: &'a ComprehensionExpr) -> Outcome<'a> {
        let Value::List(items) = self.value(&fold.iter_range.expr)? else {
            return Err(unsupported("a loop over anything but a list"));
        };
        let mut so_far = self.value(&fold.accu_init.expr);
        for item in items.iter() {
            if !self.with([(&fold.accu_var, so_far.clone())], &fold.loop_cond.expr)?.as_bool()? {
                break;
            }
            so_far = self
                .with([(&fold.accu_var, so_far), (&fold.iter_var, Ok(item.clone()))], &fold.loop_step.expr);
        }
        self.with([(&fold.accu_var, so_far)], &fold.result.expr)
    }

    fn with<const N: usize>(
        &mut self,
        variables: [(&'a String, Outcome<'a>); N],
        body: &'a Expr,
    ) -> Outcome<'a> {
        self.variables.extend(variables.map(|(name, outcome)| (name.as_str(), outcome)));
        let outcome = self.value(body);
        self.variables.truncate(self.variables.len() - N);
        outcome
    }
}
