//! NVML in a child process, with a deadline on each call.
//!
//! `worker` is the child, `protocol` is what the two processes exchange, and the rest runs in the parent.

mod client;
mod lock;
pub(crate) mod protocol;
mod ranges;
mod session;
pub(crate) mod smi;
mod transcript;
mod worker;

pub use client::{Deadlines, Nvml};
pub(crate) use lock::{Access, NvmlGuard};
pub(crate) use session::{PendingRequest, Session};
pub use transcript::{Exchange, Transcript};
pub use worker::serve_worker;
