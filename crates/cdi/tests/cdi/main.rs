//! The library, through its public interface.

#![allow(clippy::unwrap_used)]

mod directory;
mod rules;
mod text;
mod transform;

use cdi::Spec;
use serde_json::{Value, json};

/// A spec of the newest version with one device, not validated.
fn spec_with(edits: Value) -> Spec {
    let device = json!({"name": "d0", "containerEdits": edits});
    serde_json::from_value(json!({"cdiVersion": "1.1.0", "kind": "example.com/gpu", "devices": [device]}))
        .unwrap()
}

fn plain_spec() -> Spec {
    spec_with(json!({"env": ["A=1"]}))
}
