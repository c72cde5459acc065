//! The plugin binary on a simulated node, with stand-ins for the API server and the kubelet.

#![allow(clippy::unwrap_used)]

mod bad_claims;
mod commands;
mod discovery;
mod driver_changes;
mod interruptions;
mod lifecycle;
mod prepare;
mod slices;
mod specs;

use gpu_sim::Hardware;
use serde_json::Value;
use testkit::Host;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-dra");

fn host_with(profile: &str, gpus: u32) -> Host {
    let host = Host::bare(PROGRAM);
    host.install(&Hardware::new(profile, gpus).unwrap());
    host
}

/// One field of each element of a list.
fn each<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().filter_map(|element| element[field].as_str()).collect()
}

/// An empty list to compare with.
const NOTHING: [&str; 0] = [];
