//! The chart's pod, under its own RBAC, on a real kubelet, scheduler and containerd. Only the GPUs are simulated.

#![allow(clippy::unwrap_used)]

mod chart;
mod claims;
mod compatibility;
mod containers;
mod doctor;
mod domains;
mod enforcement;
mod example_driver;
mod extras;
mod faults;
mod fractions;
mod imex;
mod mig;
mod nodes;
mod operator;
mod passthrough;
mod repair;
mod restarts;
mod rollouts;
mod sharing;
mod status;
mod uninstall;
