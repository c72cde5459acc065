//! The crate through its public interface.

#![allow(clippy::unwrap_used)]

mod channel;
mod decode;
mod limits;
mod precedence;
mod quantity;

use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

fn parameters(kind: &str, sharing: Value) -> Value {
    json!({"apiVersion": api::API_VERSION, "kind": kind, "sharing": sharing})
}

fn with_mps(settings: Value) -> Value {
    parameters("GpuConfig", json!({"strategy": "MPS", "mpsConfig": settings}))
}
