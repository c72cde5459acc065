//! Finds a driver's files under a root, and decides what a volume of it holds.

mod driver;
mod expected;
mod libraries;
mod not_found;
mod others;
mod places;
mod platform;
mod problems;
mod search;
mod source;
mod tree;

pub use driver::Driver;
pub use not_found::NotFound;
pub use platform::Unsupported;
pub use problems::{Missing, Rejection};
pub use search::Search;
pub(crate) use source::Source;
