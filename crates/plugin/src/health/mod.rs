//! Which GPUs are unhealthy. One plugin instance watches them and keeps the list, and every instance reads it.

mod announce;
mod closed_gpus;
mod fault_list;
mod recovery;
mod report;
mod tracker;
mod watcher;
mod xid_log;

pub use fault_list::FaultList;
pub use report::report;
pub use watcher::Watcher;
