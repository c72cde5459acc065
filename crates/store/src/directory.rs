//! One driver's state directory, and its parts.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use model::DriverName;
use model::fabric::FabricPartitions;
use model::faults::Faults;
use model::overrides::NodeOverrides;
use model::usage::Usages;
use model::vfio::KnownGpus;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::changes::Changes;
use crate::claims::Claims;
use crate::device_metadata::DeviceMetadata;
use crate::envelope::StoredFile;
use crate::error::{Error, at};
use crate::hand_overs::HandOvers;
use crate::locks::Locks;
use crate::mig_modes::MigModes;
use crate::pending_releases::PendingReleases;
use crate::repairs::Repairs;
use crate::restores::Restores;
use crate::retired_volumes::RetiredVolumes;
use crate::saved_settings::SavedSettings;
use crate::takeover::Takeover;
use crate::vfio_bindings::VfioBindings;

const LIMITS_SOCKET: &str = "memory-limits";

/// The IDs of the GPUs that a device plugin has advertised. An empty set means that it may have any GPU.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DevicePluginGpus {
    pub ids: BTreeSet<String>,
}

/// The NVIDIA driver whose GPUs the node last published.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PublishedDriver {
    pub driver_version: String,
}

#[derive(Clone)]
pub struct Store {
    pub driver: DriverName,
    pub directory: PathBuf,
    pub claims: Claims,
    pub pending_releases: PendingReleases,
    pub locks: Locks,
    pub changes: Changes,
    pub mig_modes: MigModes,
    pub saved_settings: SavedSettings,
    pub retired_volumes: RetiredVolumes,
    pub takeover: Takeover,
    pub repairs: Repairs,
    pub restores: Restores,
    pub hand_overs: HandOvers,
    pub device_metadata: DeviceMetadata,
    /// Only the instance that owns the node writes it.
    pub usages: StoredFile<Usages>,
    /// Only the instance that owns the node writes it.
    pub published_driver: StoredFile<PublishedDriver>,
    pub vfio_bindings: VfioBindings,
    /// A writer holds the lock [`Locks::known_gpus`].
    pub known_gpus: StoredFile<KnownGpus>,
    /// A writer holds the lock [`Locks::fabric`].
    pub fabric_partitions: StoredFile<FabricPartitions>,
    pub faults: StoredFile<Faults>,
    /// The Node's overrides as last read, so that the plugin can start without the API server.
    pub overrides: StoredFile<NodeOverrides>,
    /// This file exists from when a device plugin is seen until it is known to be gone.
    pub device_plugin: StoredFile<DevicePluginGpus>,
}

impl Store {
    /// The names of the entries that the store or the Go driver keeps in the directory, with the locks last.
    pub const ENTRIES: [&str; 26] = [
        "adopted.json",
        "checkpoint.json",
        "claims",
        "damaged",
        "device-plugin.json",
        "dra-device-metadata",
        "ended",
        "fabric-partitions.json",
        "faults.json",
        "hand-over",
        "holders",
        "kernel-log.json",
        "known-gpus.json",
        LIMITS_SOCKET,
        "metadata",
        "mig",
        "pu.lock",
        "published-driver.json",
        "repairs",
        "restored",
        "retired",
        "settings",
        "usages.json",
        "vfio",
        "wishes.json",
        "locks",
    ];

    /// Returns the store of `driver`, under the kubelet's `plugins` directory. This does no I/O.
    pub fn new(plugins: &Path, driver: DriverName) -> Self {
        let directory = plugins.join(driver.0);
        let locks = Locks { directory: directory.join("locks") };
        let claims = Claims { directory: directory.clone(), locks: locks.clone() };
        let changes = Changes { path: directory.join("mig/changes"), own: Default::default() };
        Self {
            driver,
            pending_releases: PendingReleases { directory: directory.join("ended"), claims: claims.clone() },
            mig_modes: MigModes { directory: directory.join("mig"), changes: changes.clone() },
            saved_settings: SavedSettings { directory: directory.join("settings") },
            retired_volumes: RetiredVolumes { directory: directory.join("retired") },
            repairs: Repairs { directory: directory.join("repairs"), writing: Default::default() },
            restores: Restores { directory: directory.join("restored") },
            hand_overs: HandOvers { directory: directory.join("hand-over"), changed: Default::default() },
            device_metadata: DeviceMetadata { directory: directory.join("metadata") },
            takeover: Takeover { directory: directory.clone(), claims: claims.clone() },
            usages: StoredFile::new(directory.join("usages.json"), false),
            published_driver: StoredFile::new(directory.join("published-driver.json"), false),
            vfio_bindings: VfioBindings { directory: directory.join("vfio") },
            known_gpus: StoredFile::new(directory.join("known-gpus.json"), true),
            fabric_partitions: StoredFile::new(directory.join("fabric-partitions.json"), false),
            faults: StoredFile::new(directory.join("faults.json"), true),
            overrides: StoredFile::new(directory.join("wishes.json"), false),
            device_plugin: StoredFile::new(directory.join("device-plugin.json"), true),
            directory,
            claims,
            locks,
            changes,
        }
    }

    /// Makes the directories that a writer needs.
    pub fn create(&self) -> Result<(), Error> {
        for name in [
            "claims",
            "damaged",
            "ended",
            "hand-over",
            "holders",
            "locks",
            "metadata",
            "mig",
            "repairs",
            "restored",
            "settings",
            "vfio",
        ] {
            let path = self.directory.join(name);
            fs::create_dir_all(&path).map_err(at(&path))?;
        }
        self.locks.reserve();
        Ok(())
    }

    /// The file that records how far the kernel log has been read.
    pub fn kernel_log<T: Serialize + DeserializeOwned>(&self) -> StoredFile<T> {
        StoredFile::new(self.directory.join("kernel-log.json"), false)
    }

    /// Where the hook asks the owning plugin pod for a container's memory limit.
    pub fn limits_socket(&self) -> PathBuf {
        self.directory.join(LIMITS_SOCKET)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entries_that_an_uninstall_removes_include_every_stored_file() {
        let store = Store::new("plugins".as_ref(), DriverName("d"));
        let kernel_log = store.kernel_log::<()>();
        for path in [
            store.usages.path(),
            store.published_driver.path(),
            store.known_gpus.path(),
            store.fabric_partitions.path(),
            store.faults.path(),
            store.overrides.path(),
            store.device_plugin.path(),
            kernel_log.path(),
        ] {
            assert!(Store::ENTRIES.iter().any(|name| store.directory.join(name) == path), "{path:?}");
        }
    }
}
