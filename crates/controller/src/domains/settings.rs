//! What the operator has chosen for ComputeDomains and for the daemons.

use std::ops::Range;
use std::time::Duration;

pub struct Settings {
    /// The namespace of the chart's pods, and of the controller's ConfigMaps.
    pub namespace: String,
    /// The channels that domains get. `None` if only the daemons are wanted, for the IMEX pools.
    pub channels: Option<Range<u32>>,
    pub max_per_namespace: usize,
    /// The number of slots in a clique. `None` if the administrator runs the daemons.
    pub clique_size: Option<u32>,
    pub all_channels_namespaces: Vec<String>,
    /// How long a channel rests after its last claim. A node that is lost or still holds it shows that in this time.
    pub quarantine: Duration,
}
