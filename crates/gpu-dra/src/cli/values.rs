//! Parsers for the values of flags.

use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser, Resettable, StyledStr, TypedValueParser};

/// A parser for one of several choices. Each choice is a name, its help text and its value.
pub fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(&'static str, &'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    let names = choices.map(|(name, help, _)| {
        PossibleValue::new(name).help(Resettable::from((!help.is_empty()).then(|| StyledStr::from(help))))
    });
    PossibleValuesParser::new(names).try_map(move |given: String| {
        let choice = choices.iter().find(|(name, ..)| name.eq_ignore_ascii_case(&given));
        choice.map(|(.., value)| *value).ok_or("it is none of the possible values")
    })
}

/// Makes a path absolute, since these paths end up in CDI specs, which other processes read.
pub fn absolute(text: &str) -> Result<PathBuf, String> {
    std::path::absolute(text).map(|path| path.components().collect()).map_err(|error| error.to_string())
}

/// Rejects patterns such as `gpu-*`. A pattern would match nothing, and the pods that it was meant for would be denied.
pub fn namespace(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    let is_name = name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-');
    is_name.then(|| name.into()).ok_or("give each namespace's whole name, as in gpu-operator,monitoring")
}
