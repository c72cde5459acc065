//! ComputeDomains: the users' resource, and what the controller and the nodes tell each other about it.

mod assignment;
mod claim;
mod clique;
mod config_map;
pub mod names;
mod node_report;
mod resource;
mod serving;

pub use assignment::{Assignment, Owner};
pub use claim::{DomainClaim, DomainDevice};
pub use clique::{Clique, Peer, Slot};
pub use config_map::Shared;
pub use node_report::NodeReport;
pub use resource::{ComputeDomain, DomainStatus, NodeStatus, Readiness};
pub use serving::Serving;
