//! The simulated `libnvidia-ml.so.1`: NVML's C ABI over a simulated node.

#![allow(unsafe_code, non_snake_case)]

#[macro_use]
mod call;
mod abi;
mod clients;
mod device;
mod doorbell;
mod events;
mod fabric;
mod instances;
mod latency;
mod links;
mod memory_limits;
#[path = "../../src/model/mod.rs"]
pub mod model;
mod partitions;
mod power;
mod reset;
mod sharing;
mod system;
