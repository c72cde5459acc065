//! What runs on the GPUs: whose it is, whether a claim exceeds its share, and how long a claimed device has been idle.

mod attribution;
mod follow;
mod idle;
mod usages;

pub use attribution::devices_of;
pub use follow::{follow, sample_without_a_monitor};
pub use idle::IdleTimes;
pub use usages::Usages;
