//! The Node annotation by which a plugin asks the controller to evict the pods on its faulty GPUs.
//!
//! A plugin has no right to evict, because an admission policy can't see which node an Eviction's pod is on.

use serde::{Deserialize, Serialize};

pub const ANNOTATION: &str = "gpu.nvidia.com/evict";
/// Faults that begin within this many seconds of each other count as simultaneous.
const SIMULTANEOUS_SECONDS: u64 = 600;
/// Keeps the annotation small. The remaining pods follow once these are gone.
pub const MAX_PODS: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EvictionRequest {
    /// When the latest of the faults began, in seconds since 1970.
    pub since: i64,
    pub pods: Vec<PodId>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

/// How many of `all` the times are simultaneous with `since`.
pub fn simultaneous(since: i64, all: impl IntoIterator<Item = i64>) -> usize {
    all.into_iter().filter(|other| other.abs_diff(since) <= SIMULTANEOUS_SECONDS).count()
}
