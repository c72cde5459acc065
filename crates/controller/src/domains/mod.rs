//! Serves ComputeDomains, and lists the members of each NVLink clique for the nodes' `nvidia-imex` daemons.
//!
//! The controller is the only writer of all this state, and only it watches ComputeDomains. `channels`, `cliques` and
//! `status` decide, from a `View` of the cluster. `pass` has the others make the writes.

mod assigner;
mod backoff;
mod channels;
mod cliques;
mod counts;
mod go_driver;
mod leftovers;
mod objects;
mod pass;
mod reserved;
mod server;
mod settings;
mod status;
mod uninstall;
mod view;
mod writer;

pub(crate) use counts::Counts;
pub(crate) use pass::run;
pub(crate) use reserved::Reserved;
pub use settings::Settings;
pub(crate) use uninstall::{remove_all, serves_domains};
