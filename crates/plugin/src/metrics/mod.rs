//! Prometheus metrics. Those that the Go driver has keep their names and labels.

mod access;
mod counters;
mod enforcement;
mod http;
mod labels;
mod repairs;
mod state;
mod tls;
mod usage;

pub use counters::Metrics;
pub use http::serve;
pub use labels::{gauge, labels};
pub use state::Sources;
