//! Takes a node over from the Go driver, which uses the same plugin directory.

mod adoption;
mod checkpoint;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::PathBuf;
use std::time::Duration;

use kubelet_plugin::Events;
use model::hash::checksum;
use model::record::Record;
use model::vfio::Binding;
use nvidia::PciDriver;
use process::Fatal;
use store::{GpuSettings, Store};

pub use self::adoption::Hardware;
use self::checkpoint::{Checkpoint, Claim};

const POLL: Duration = Duration::from_millis(500);
const RETURN_POLL: Duration = Duration::from_secs(10);
const MAX_CHECKPOINT_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct Takeover {
    pub registry_directory: PathBuf,
    /// Whether partitions are created on demand. The Go driver's checkpoint does not say who created a partition, so
    /// this driver decides by the feature gate, as the Go driver does.
    pub on_demand: bool,
    pub store: Store,
    pub events: Events,
}

impl Takeover {
    /// Waits until the Go driver has stopped. The Go driver can prepare nothing while the returned lock is held.
    pub async fn wait_until_it_has_stopped(&self) -> Result<File, Fatal> {
        let path = self.store.directory.join("pu.lock");
        let lock = File::options().create(true).append(true).open(&path);
        let lock = lock.map_err(|cause| format!("cannot open {}: {cause}", path.display()))?;
        let mut has_warned = false;
        while self.is_running().unwrap_or(true) || lock.try_lock_shared().is_err() {
            if !std::mem::replace(&mut has_warned, true) {
                let message = "the Go driver is still running on this node, so this plugin waits. Uninstall it, \
                               and its claims will be taken over";
                self.events.warn("WaitingForGoDriver", message);
            }
            tokio::time::sleep(POLL).await;
        }
        // Remove the Go driver's stale registration socket, which the kubelet would otherwise retry forever.
        let _ = fs::remove_file(self.registry_directory.join(format!("{}-reg.sock", self.store.driver)));
        if let Some(bytes) = self.read_checkpoint()? {
            self.store.takeover.reset_if_checkpoint_changed(&checksum(&bytes))?;
        }
        Ok(lock)
    }

    /// Warns if the Go driver starts again. The kubelet then sends its calls to the Go driver, where they all fail.
    pub async fn warn_if_it_returns(&self) -> Infallible {
        let mut was_running = false;
        loop {
            tokio::time::sleep(RETURN_POLL).await;
            if !std::mem::replace(&mut was_running, self.is_running().unwrap_or(false)) && was_running {
                let message = "the Go driver has started on this node, which this plugin serves. No GPU pod \
                               can start until one of the two is uninstalled";
                self.events.warn("GoDriverRunning", message);
            }
        }
    }

    fn is_running(&self) -> io::Result<bool> {
        Ok(node::host::sockets::go_driver(&self.store.directory)?.is_some())
    }

    /// Turns the checkpoint's claims into records, once. If the plugin is killed meanwhile, the next scan does the
    /// rest.
    pub fn adopt_claims(&self, node: &Hardware<'_>) -> Result<(), Fatal> {
        if !self.store.takeover.is_due() {
            return self.reconsider_withheld(node);
        }
        let _takeover_lock = self.store.locks.takeover()?;
        let Some(bytes) = self.read_checkpoint()?.filter(|_| self.store.takeover.is_due()) else {
            return Ok(());
        };
        let checkpoint = Checkpoint::parse(&bytes).unwrap_or_else(|cause| {
            let message = format!(
                "the Go driver's checkpoint is damaged ({cause}), so no claim is taken over. Only the scheduler \
                 keeps their devices from others; drain the node when you can"
            );
            self.events.warn("TakeoverFailed", &message);
            Checkpoint::default()
        });
        let mut adopted = Vec::new();
        // Adopt finished prepares first, since an unfinished one may name a device that a running pod has.
        let mut claims = Vec::from_iter(&checkpoint.claims);
        claims.sort_by_key(|(_, claim)| !claim.as_ref().is_ok_and(Claim::is_finished));
        for (uid, claim) in claims {
            let boot_id = &checkpoint.boot_id.clone().unwrap_or_else(|| node.boot_id());
            let record = claim.as_ref().map(|claim| {
                Some(claim).zip(adoption::record(
                    self.store.driver,
                    uid,
                    claim,
                    boot_id,
                    node,
                    self.on_demand,
                ))
            });
            let failure = match record {
                _ if self.store.claims.has(uid) => None,
                Ok(None) => continue,
                Ok(Some((claim, record))) => self.keep(claim, &record, node)?,
                Err(cause) => Some(cause.clone()),
            };
            match failure {
                None => adopted.push(uid.clone()),
                Some(cause) => self.events.warn(
                    "TakeoverFailed",
                    &format!("the Go driver's claim {uid:.64?} is not taken over: {cause}"),
                ),
            }
        }
        self.events.note("TookOver", &format!("took over {} of the Go driver's claims", adopted.len()));
        Ok(self.store.takeover.note(checksum(&bytes), adopted)?)
    }

    /// Retries the claims whose GPUs are withheld: a GPU that was unresponsive or excluded at the takeover may answer
    /// now.
    fn reconsider_withheld(&self, node: &Hardware<'_>) -> Result<(), Fatal> {
        let withheld = |uid: &str| self.store.claims.read(uid).ok()?.filter(|record| record.withheld);
        let mut uids = self.store.takeover.adopted();
        uids.retain(|uid| withheld(uid).is_some());
        let bytes = if uids.is_empty() { None } else { self.read_checkpoint()? };
        let Some(Ok(checkpoint)) = bytes.as_deref().map(Checkpoint::parse) else { return Ok(()) };
        for uid in uids {
            let Some(Ok(claim)) = checkpoint.claims.get(&uid) else { continue };
            let Some(_lock) = self.store.locks.try_claim(&uid)? else { continue };
            let Some(earlier) = withheld(&uid) else { continue };
            let is_better = |record: &Record| !record.withheld && record.owned_gpus() == earlier.owned_gpus();
            let record =
                adoption::record(self.store.driver, &uid, claim, &earlier.boot_id, node, self.on_demand);
            if let Some(record) = record.filter(is_better) {
                self.keep(claim, &record, node)?;
            }
        }
        Ok(())
    }

    /// Stores an adopted claim. Returns the conflict if another claim already holds one of its devices.
    fn keep(
        &self,
        claim: &Claim,
        record: &Record,
        node: &Hardware<'_>,
    ) -> Result<Option<String>, store::Error> {
        let made = record.owned().filter(|device| device.on_demand().is_some());
        // The Go driver would have switched MIG mode off after the last partition, so this driver takes that over.
        for gpu in
            made.filter_map(|device| node.inventory().gpu(&device.uuid)).filter(|gpu| gpu.mig.switchable)
        {
            self.store.mig_modes.set_ours(&gpu.uuid, true)?;
        }
        // Save the settings before the record, since a claim that has a record is not adopted again.
        for device in record.owned().filter(|_| record.boot_id == node.boot_id()) {
            let (settings, _gpu) =
                (claim.settings_to_restore(&device.name), self.store.claims.lock_gpu(&device.uuid)?);
            if settings != GpuSettings::default() {
                self.store.saved_settings.set(&device.uuid, &node.driver_load(), settings)?;
            }
        }
        let is_taken = |address: &_| node.kernel.pci_driver(*address) != Some(PciDriver::Nvidia);
        for address in record.vfio().map(|vfio| vfio.address).filter(is_taken) {
            let (bindings, boot_id) = (&self.store.vfio_bindings, node.boot_id());
            if record.boot_id == boot_id && bindings.get(address, &boot_id)?.is_none() {
                // NVIDIA's driver may be unloaded when the claim ends, so note now that the node has it.
                let has_driver = node.kernel.registered_pci_driver("nvidia").is_some();
                bindings.file(address).write(&Binding {
                    claim: record.uid.clone(),
                    boot_id,
                    functions: if has_driver {
                        node::vfio::assumed_functions(node.kernel, address)
                    } else {
                        Vec::new()
                    },
                    ..Default::default()
                })?;
            }
        }
        match self.store.claims.acquire(record) {
            Err(held @ store::Error::Held { .. }) => return Ok(Some(held.to_string())),
            other => drop(other?),
        }
        if record.withheld {
            let message = format!(
                "the Go driver's claim {} uses MPS or a device that this node does not show, so its GPUs are unschedulable until it ends",
                record.title()
            );
            self.events.warn("GpuWithheld", &message);
        }
        Ok(None)
    }

    fn read_checkpoint(&self) -> Result<Option<Vec<u8>>, Fatal> {
        let (path, mut bytes) = (self.store.takeover.go_checkpoint(), Vec::new());
        let read: io::Result<_> =
            File::open(&path).and_then(|file| file.take(MAX_CHECKPOINT_BYTES).read_to_end(&mut bytes));
        match read {
            Ok(_) => Ok(Some(bytes)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(format!("cannot read {}: {cause}", path.display()).into()),
        }
    }
}
