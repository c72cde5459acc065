//! `gpu-dra compute-domain-plugin`: the DRA driver `compute-domain.nvidia.com` on one node.
//!
//! A node's devices are only tickets. A prepare looks up the channel that the controller has given the claim's domain.
//! The plugin also tells the node's IMEX pod which `nvidia-imex` to run, long before any job needs it.

mod announce;
mod clean_up;
mod context;
mod daemon;
mod go_driver;
mod janitor;
mod jobs;
mod keeper;
mod metrics;
mod scan_loop;
mod serve;
mod service;
mod settings;

pub use clean_up::clean_node;
pub use serve::run;
pub use settings::{Daemon, Settings};
