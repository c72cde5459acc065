//! A record of NVML requests, answers and durations, for a bug report.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use serde::Serialize;
use serde_json::Value;

use super::protocol::{GpuId, Request};
use crate::types::NvmlError;

/// The exchanges of the last worker that was started.
#[derive(Clone, Debug, Default)]
pub struct Transcript(Arc<Mutex<Vec<Exchange>>>);

/// One request of a discovery, which makes one or several NVML calls.
#[derive(Clone, Debug, Serialize)]
pub struct Exchange {
    question: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    gpu: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    peer: Option<u32>,
    milliseconds: u128,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Answer(Value),
    Error(String),
}

impl Transcript {
    /// The exchanges, in the order of the requests.
    pub fn exchanges(&self) -> Vec<Exchange> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn add(&self, request: &Request, answer: &Result<Value, NvmlError>, time: Duration) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (question, gpu, peer) = match *request {
            Request::Start { .. } => {
                all.clear();
                ("start", None, None)
            }
            Request::Describe(GpuId::Index(index)) => ("describe", Some(index), None),
            Request::Fabric { index } => ("fabric", Some(index), None),
            Request::Links { index } => ("links", Some(index), None),
            Request::AreLinked { index, peer } => ("linked", Some(index), Some(peer)),
            _ => return,
        };
        let outcome = answer.clone().map_or_else(|error| Outcome::Error(error.to_string()), Outcome::Answer);
        all.push(Exchange { question, gpu, peer, milliseconds: time.as_millis(), outcome });
    }
}
