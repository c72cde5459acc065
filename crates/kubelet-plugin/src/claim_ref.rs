//! The identity of a claim, checked so that it is safe in paths and URLs.

use std::fmt;

/// A claim, as the kubelet names it. The fields are validated, so they are safe in paths and URLs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClaimRef {
    /// The claim's namespace.
    pub namespace: String,
    /// The claim's name. A later claim may reuse it.
    pub name: String,
    /// The claim's UID. Key all state by the UID, because it is never reused.
    pub uid: String,
}

/// A field that no API server would have issued, with its first 64 characters. A retry can't help.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidClaimRef {
    /// The namespace is malformed.
    #[error("{0:?} is not a claim's namespace: that is {NAMESPACE}")]
    Namespace(String),
    /// The name is malformed.
    #[error("{0:?} is not a claim's name: that is {NAME}")]
    Name(String),
    /// The UID is malformed.
    #[error("{0:?} is not a claim's UID: that is {UID}")]
    Uid(String),
}

/// What a field may contain. Its first character must be a letter or a digit.
struct Syntax {
    punctuation: &'static str,
    max_bytes: usize,
}

const NAMESPACE: Syntax = Syntax { punctuation: "-", max_bytes: 63 };
const NAME: Syntax = Syntax { punctuation: "-.", max_bytes: 253 };
const UID: Syntax = Syntax { punctuation: "-", max_bytes: 128 };

impl Syntax {
    fn check(&self, text: &str, error: fn(String) -> InvalidClaimRef) -> Result<String, InvalidClaimRef> {
        let is_valid = text.len() <= self.max_bytes
            && text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || self.punctuation.contains(c));
        if is_valid { Ok(text.into()) } else { Err(error(text.chars().take(64).collect())) }
    }
}

impl fmt::Display for Syntax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "1 to {} letters, digits or any of {:?}", self.max_bytes, self.punctuation)
    }
}

impl ClaimRef {
    /// Validates the three fields.
    pub fn new(namespace: &str, name: &str, uid: &str) -> Result<Self, InvalidClaimRef> {
        Ok(Self {
            namespace: NAMESPACE.check(namespace, InvalidClaimRef::Namespace)?,
            name: NAME.check(name, InvalidClaimRef::Name)?,
            uid: UID.check(uid, InvalidClaimRef::Uid)?,
        })
    }
}

impl fmt::Display for ClaimRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_error_names_the_field_and_its_syntax() {
        assert_eq!(
            ClaimRef::new("default", "a/b", "1").unwrap_err().to_string(),
            r#""a/b" is not a claim's name: that is 1 to 253 letters, digits or any of "-.""#
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn an_accepted_claim_is_safe_in_paths_and_urls(name in "[a./?%é-]{0,4}", uid in "[a./\\x00-]{0,4}") {
            if let Ok(claim) = ClaimRef::new("default", &name, &uid) {
                for text in [claim.name, claim.uid] {
                    prop_assert!(!text.is_empty() && !text.starts_with('.') && !text.contains(['/', '?', '%', '\0']));
                }
            }
        }
    }
}
