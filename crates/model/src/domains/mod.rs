//! ComputeDomains: the users' resource, and what the controller and the nodes tell each other about it.

mod assignment;
mod claim;
mod clique;
mod config_map;
mod node_report;
mod serving;

pub use api::cluster::{ComputeDomain, DomainStatus, NodeStatus, Readiness, domain_names as names};
pub use assignment::{Assignment, Owner};
pub use claim::{DomainClaim, DomainDevice};
pub use clique::{Clique, Peer, Slot};
pub use config_map::Shared;
pub use node_report::NodeReport;
pub use serving::Serving;
