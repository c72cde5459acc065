//! The error of a search that finds no driver.

use std::fmt;
use std::path::PathBuf;

use super::platform::Unsupported;
use super::problems::Rejection;
use crate::{DriverVersion, Stamp};

/// There is no such driver under the root.
#[derive(Debug, thiserror::Error)]
pub struct NotFound {
    /// The root.
    pub root: PathBuf,
    /// The version that was asked for.
    pub wanted: Option<DriverVersion>,
    /// Another version that is there instead.
    pub other_version: Option<DriverVersion>,
    /// Set if the host's platform is unsupported, so that no search could succeed.
    pub unsupported: Option<Unsupported>,
    /// Each place that was tried.
    pub tried: Vec<Rejection>,
    /// A stamp that stops being current when a new search could succeed.
    pub stamp: Stamp,
}

impl fmt::Display for NotFound {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(host) = self.unsupported {
            return host.fmt(f);
        }
        let version = self.wanted.as_ref().map(|version| format!(" {version}")).unwrap_or_default();
        write!(f, "no NVIDIA driver{version} under {}. Tried:", self.root.display())?;
        self.tried.iter().try_for_each(|rejection| write!(f, "\n  {rejection}"))
    }
}
