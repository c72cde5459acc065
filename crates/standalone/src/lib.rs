//! The commands for hosts without Kubernetes: `gpu-dra volume` and `gpu-dra cdi generate`.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

pub mod spec;
pub mod volume;
