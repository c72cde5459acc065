//! Names that the fakes agree on.

/// The node's name.
pub const NODE: &str = "node-1";
