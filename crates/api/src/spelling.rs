//! Finds "did you mean" suggestions.

/// Longer words get no suggestion, because comparing them takes quadratic time.
const MAX_WORD_BYTES: usize = 256;

/// The candidate of which `word` is most likely a misspelling: it may differ in case and separators,
/// and by one edit in four characters, up to three.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let letters =
        |text: &str| (text.len() <= MAX_WORD_BYTES).then(|| text.replace(['-', '_', ' '], "").to_lowercase());
    let word = letters(word)?;
    let near = candidates.into_iter().filter_map(|candidate| {
        let other = letters(candidate)?;
        let edits = strsim::osa_distance(&word, &other);
        (edits <= (other.len() / 4).clamp(1, 3)).then_some((edits, candidate))
    });
    near.min_by_key(|(edits, _)| *edits).map(|(_, candidate)| candidate)
}
