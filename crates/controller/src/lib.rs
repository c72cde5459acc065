//! The cluster-wide work: the pools of IMEX channels, and what Helm's hooks run.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

pub mod check_shares;
mod pools;
mod reconciler;
mod run;
mod slices;
pub mod uninstall;

pub use run::{Lease, Settings, run};
