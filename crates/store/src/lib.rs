//! Everything that the plugin keeps on a node's disk. Nothing is cached, so any plugin pod can serve any call.
//!
//! [`Store`] is one driver's state directory. Each of its parts has a module that describes that part's files.

#![expect(missing_docs, reason = "only this workspace uses the crate, so a comment must add something")]

mod changes;
mod claims;
mod device_metadata;
mod directory;
mod domain_claims;
mod envelope;
mod error;
mod file_lock;
mod files;
mod hand_overs;
mod locks;
mod mig_modes;
mod pending_releases;
mod record_file;
mod repairs;
mod restores;
mod retired_volumes;
mod saved_settings;
mod takeover;
#[cfg(test)]
mod tests;
mod vfio_bindings;

pub use device_metadata::DeviceMetadata;
pub use directory::{DevicePluginGpus, PublishedDriver, Store};
pub use domain_claims::DomainClaims;
pub use envelope::StoredFile;
pub use error::{Error, Unreadable};
pub use file_lock::Lock;
pub use saved_settings::GpuSettings;
