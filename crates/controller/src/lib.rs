//! The cluster-wide work: the pools of IMEX channels, ComputeDomains, the evictions from faulty GPUs, the usage for tenants, and what Helm's hooks run.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

pub mod check_shares;
pub mod domains;
mod evictions;
mod pools;
mod reconciler;
mod run;
mod slices;
pub mod uninstall;
mod usage;

pub use run::{Lease, Settings, run};
