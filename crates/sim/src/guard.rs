//! Keeps simulated GPUs off nodes that have real ones.

use std::path::Path;

use driver_volume::Search;

use crate::Error;

/// The usual driver roots: the host's own, the GPU Operator's and GKE's.
const DRIVER_ROOTS: [&str; 3] = ["", "run/nvidia/driver", "home/kubernetes/bin/nvidia"];

/// Fails if the host whose root is at `host_root` has an NVIDIA driver: loaded, or installed in a
/// usual place or at `driver_root`.
pub fn refuse_real_driver(host_root: &Path, driver_root: &str) -> Result<(), Error> {
    // A wrong path must not pass for a host without a driver.
    host_root
        .read_dir()
        .map_err(|cause| Error::Refused(format!("cannot read {}: {cause}", host_root.display())))?;
    let loaded =
        ["proc/driver/nvidia", "sys/module/nvidia"].into_iter().find(|sign| host_root.join(sign).exists());
    let installed = || {
        DRIVER_ROOTS
            .into_iter()
            .chain([driver_root.trim_start_matches('/')])
            .find(|root| Search::new(host_root.join(root)).find().is_ok())
    };
    match loaded.or_else(installed) {
        Some(place) => Err(Error::Refused(format!(
            "this node has a real NVIDIA driver (at /{place}), and its pods would get simulated GPUs. \
             Turn the simulation off, or keep it to other nodes"
        ))),
        None => Ok(()),
    }
}
