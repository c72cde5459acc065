//! Repairs faulty GPUs. `planner` decides what each GPU needs, `reset` resets one, and `node_writer` puts the rest on the
//! Node: the conditions, and the pods that the controller is to evict.

mod dcgm;
mod holders;
mod node_writer;
mod plan;
mod planner;
mod reset;
mod shared;
mod task;

pub use node_writer::clear_node;
pub use reset::Reset;
pub use shared::{Repairer, Resets, now};
pub use task::{run, withdraw_interrupted};
