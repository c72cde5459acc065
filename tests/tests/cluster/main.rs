//! The chart's pod, under its own RBAC, on a real kubelet, scheduler and containerd. Only the GPUs are simulated.

#![allow(clippy::unwrap_used)]

mod chart;
mod claims;
mod doctor;
mod enforcement;
mod faults;
mod imex;
mod mig;
mod nodes;
mod restarts;
mod status;
