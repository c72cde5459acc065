//! One claim's life on a node: plan, record, apply and undo.
//!
//! Each kubelet call first waits for the claim's lock, the API server and the first scan. If the kubelet cancels the
//! call during those waits, nothing has changed. The changes then run on a thread that owns the lock and always
//! finishes. The `effects` module has the changes that a claim makes to the node.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

mod checks;
mod claim_spec;
mod context;
mod effects;
mod error;
pub mod gpu_state;
pub mod hand_over;
pub mod janitor;
mod prepare;
mod release;
mod status;
mod steps;

pub use claim_spec::{device_numbers, refresh_hooks};
pub use context::{Context, Policy};
pub use effects::reconcile_fabric;
pub use error::Error;
pub use prepare::Preparer;
pub use release::unprepare;
pub use status::StatusWriter;
pub use steps::restore;
