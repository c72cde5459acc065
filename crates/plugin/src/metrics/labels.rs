//! The labels of a series, and who may see which.

pub type Labels = Vec<(&'static str, String)>;

pub fn labels<const N: usize>(pairs: [(&'static str, &str); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.into())).into()
}

/// Who a scrape is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    /// Any pod may be asking, so series are summed over the labels that name tenants.
    Anyone,
    Operator,
}

impl Audience {
    pub fn redact(self, mut labels: Labels) -> Labels {
        labels.retain(|(name, _)| self == Self::Operator || !["namespace", "claim", "pod"].contains(name));
        labels
    }
}
