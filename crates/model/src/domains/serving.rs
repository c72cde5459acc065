//! The controller's word that no other driver serves the cluster's ComputeDomains. The nodes wait for it.
//!
//! The chart makes the ConfigMap without any data, so that it goes when the feature is turned off.

use serde::{Deserialize, Serialize};

use super::config_map::Shared;
use super::names::SERVING;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Serving {
    /// False if the controller only lists the cliques, for the IMEX pools.
    pub domains: bool,
}

impl Shared for Serving {
    const KIND: &str = "serving";

    fn object_name(&self) -> String {
        SERVING.into()
    }
}
