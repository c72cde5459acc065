//! The findings that several checks share.

pub use output::finding::*;

/// The fix for a problem with a file that the plugin rewrites when it starts.
pub const RESTART: &str =
    "delete the plugin's pod on this node; if the new pod does not fix this, its log says why";

/// The finding for a check of the plugin's own files, on a node where the plugin has never run.
pub fn not_installed() -> Vec<Finding> {
    vec![unchecked("no plugin has run on this node yet")]
}
