//! `gpu-dra plugin`: the node's long-running tasks.
//!
//! `serve` assembles the tasks from [`Settings`]. Every instance scans the node and answers the kubelet. While two pods
//! overlap in a rollout, only one of them, the `owner`, watches health, publishes, changes GPUs and cleans up.
//!
//! [`domains`] is the plugin for ComputeDomains, which runs as a second process.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

mod clean_up;
pub mod domains;
mod enforcement;
mod fabric_partitions;
mod hand_over;
mod health;
mod labels;
mod load;
mod maintenance;
mod memory_limits;
mod metrics;
mod migration;
mod mps_supervisor;
mod operations;
mod overrides;
mod owner;
mod pod_replacement;
mod pool;
mod repair;
mod rescan_schedule;
mod retention;
mod rollout;
mod scan_loop;
mod serve;
mod service;
mod settings;
mod spec_keeper;
mod takeover;
mod upgrade_spread;
mod withheld;

pub use clean_up::clean_node;
pub use mps_supervisor::supervise_mps;
pub use prepare::Policy;
pub use serve::run;
pub use settings::{DaemonPods, HealthSettings, MetricsSettings, MigLayout, Settings};
