//! A claim's record and its CDI specs, kept in step.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use cdi::SpecDir;
use kubelet_plugin::Events;
use tokio::sync::watch;

use super::partitions::Partitioner;
use super::record::Unreadable;
use super::{GpuSettings, HeldDevice, Ledger, Record, StateError};
use crate::device_plugins::{DevicePluginFinder, DevicePlugins};
use crate::faults::Faults;
use crate::node::{DeviceNode, NodeSnapshot};
use crate::specs::{self, BaseSpec, GrantHook};

/// Unless a method says otherwise, the caller holds the claim's lock.
pub struct ClaimFiles {
    pub ledger: Ledger,
    pub specs: SpecDir,
    pub base: BaseSpec,
    pub hook: GrantHook,
    /// The installed hook that sets a container up.
    pub setup_hook: PathBuf,
    pub daemons: mps::Directory,
    /// Whether claims of different namespaces may have one MPS daemon.
    pub mps_across_namespaces: bool,
    pub faults: watch::Receiver<Faults>,
    /// `None` if they are to be ignored.
    pub device_plugins: Option<Arc<DevicePluginFinder>>,
    pub kernel: nvidia::Kernel,
    pub events: Events,
}

impl ClaimFiles {
    /// Every step is repeated each time, which mends whatever a kill or a reboot left undone.
    pub(super) fn prepare(&self, mut record: Record, node: &Arc<NodeSnapshot>) -> Result<(), StateError> {
        if record.withheld {
            return Ok(());
        }
        if record.needs_set_up() {
            record.driver_load.clone_from(&node.driver_load);
        }
        self.set_up(&mut record, node)?;
        self.base.sync_for(&record, node)?;
        // An unprepare may have tired of waiting for those steps.
        if self.ledger.is_ended(&record.uid) {
            return Err(StateError::Ended);
        }
        self.write_spec(&record, Some(node))
    }

    fn set_up(&self, record: &mut Record, node: &NodeSnapshot) -> Result<(), StateError> {
        let _gpus = self.ledger.lock_if_free(record)?;
        self.check_namespaces(record)?;
        self.ledger.write(record)?;
        Partitioner::new(&self.ledger, &self.kernel, node).realise(record)?;
        self.gpus_to_settle(record).into_iter().try_for_each(|gpu| self.ledger.settle(gpu, node))?;
        self.want_daemons(record, node)?;
        for (channel, all) in record.channels().zip(node.inventory.channels.into_iter().cycle()) {
            let made = node.make_in_dev_root(&DeviceNode::channel(all.major, channel.number), &self.kernel);
            made.into_iter().for_each(|failure| tracing::warn!("{failure}"));
        }
        Ok(())
    }

    /// A driver can be reloaded under a pod whose containers don't have it open, and the kubelet won't ask again.
    fn follow_driver_load(&self, record: &mut Record, node: &NodeSnapshot) -> Result<(), StateError> {
        let is_behind = record.needs_set_up() && !record.withheld && record.driver_load != node.driver_load;
        if !is_behind || node.driver_load != self.kernel.driver_load() {
            return Ok(());
        }
        let channels = record.devices.iter_mut().filter_map(|device| device.channel.as_mut());
        for (channel, all) in channels.zip(node.inventory.channels.into_iter().cycle()) {
            channel.locate(all.major, node);
        }
        self.set_up(record, node)?;
        record.driver_load.clone_from(&node.driver_load);
        self.ledger.write_record(record)
    }

    /// `node` may be `None` for a record with nothing to undo.
    pub(super) fn release(
        &self,
        uid: &str,
        mut record: Option<Record>,
        node: Option<&NodeSnapshot>,
    ) -> Result<(), StateError> {
        // First, so that no container can start on what is about to go.
        self.specs.remove(&specs::claim::file_name(uid))?;
        if let Some((record, node)) = record.as_mut().zip(node) {
            let _gpus = self.ledger.lock_gpus(record)?;
            let settled =
                self.gpus_with_earlier_settings(record).try_for_each(|gpu| self.ledger.settle(gpu, node));
            Partitioner::new(&self.ledger, &self.kernel, node)
                .undo(record, &record.on_demand())
                .and(settled)?;
        }
        self.ledger.release(uid, record.as_ref())?;
        if self.ledger.unmark_ended(uid)? || record.is_some_and(|record| record.is_adopted()) {
            self.ledger.note_change();
        }
        Ok(())
    }

    /// The first step of a release where other claims may share its settings and daemons: it no longer counts.
    pub(super) fn leave(&self, record: &Record) -> Result<(), StateError> {
        self.specs.remove(&specs::claim::file_name(&record.uid))?;
        self.ledger.mark_ended(&record.uid)?;
        self.stop_daemons(record)
    }

    pub(super) fn gpus_with_earlier_settings<'a>(
        &'a self,
        record: &'a Record,
    ) -> impl Iterator<Item = &'a str> {
        let has_some = |gpu: &&str| {
            self.ledger.earlier_settings(gpu, || self.kernel.driver_load()) != GpuSettings::default()
        };
        record.owned_gpus().into_iter().filter(has_some)
    }

    /// For a plain claim on GPUs with nothing to restore there is none, so it starts no NVML.
    fn gpus_to_settle<'a>(&'a self, record: &'a Record) -> BTreeSet<&'a str> {
        let asking = record.owned().filter(|device| device.has_sharing()).map(|device| device.uuid.as_str());
        asking.chain(self.gpus_with_earlier_settings(record)).collect()
    }

    /// Leaves a release to the janitor. It needs no lock, since a hung call may have that.
    pub(super) fn defer_release(&self, uid: &str) -> Result<(), StateError> {
        self.specs.remove(&specs::claim::file_name(uid))?;
        self.ledger.mark_ended(uid)?;
        self.ledger.note_change();
        Ok(())
    }

    /// A claim that is marked and has a spec was prepared again, by a release that knows no marks.
    pub(super) fn is_still_ended(&self, uid: &str) -> bool {
        let has_spec = matches!(self.specs.read(&specs::claim::file_name(uid)), Ok(Some(_)));
        if has_spec && self.ledger.unmark_ended(uid).is_ok_and(|was_marked| was_marked) {
            self.ledger.note_change();
        }
        !has_spec && self.ledger.is_ended(uid)
    }

    /// Mends a prepared claim's record and writes its spec again, since the kubelet won't ask before a
    /// container restarts. Takes the claim's lock, and returns false if that is held.
    pub fn restore(&self, uid: &str, node: Option<&NodeSnapshot>) -> Result<bool, StateError> {
        let Some(_lock) = self.ledger.try_lock_claim(uid)? else { return Ok(false) };
        self.restore_locked(uid, node).map(|()| true)
    }

    fn restore_locked(&self, uid: &str, node: Option<&NodeSnapshot>) -> Result<(), StateError> {
        let Some(mut record) = self.repaired_record(uid)? else { return Ok(()) };
        // After a reboot the kubelet does ask, and the hardware has to be checked first.
        if record.boot_id != self.boot_id() || self.ledger.is_ended(uid) {
            return Ok(());
        }
        node.map_or(Ok(()), |node| self.follow_driver_load(&mut record, node))?;
        // An unprepare may have tired of waiting for that.
        if !record.is_complete() || self.ledger.is_ended(uid) {
            return Ok(());
        }
        self.ledger.refresh_copy(&record);
        self.write_spec(&record, node)?;
        // A lost wish is made again, and after a driver swap it needs the new volume.
        if let Some(node) = node.filter(|_| !record.daemons().is_empty()) {
            let _gpus = self.ledger.lock_gpus(&record)?;
            self.want_daemons(&record, node)?;
        }
        Ok(())
    }

    /// Adds or removes every spec's grant hooks. Takes the locks, and returns false if a claim's was held.
    pub fn refresh_hooks(&self) -> Result<bool, StateError> {
        self.base.refresh_hooks()?;
        let mut is_complete = true;
        for uid in self.ledger.uids()? {
            let is_withheld = matches!(self.ledger.read(&uid), Ok(Some(Record { withheld: true, .. })));
            if is_withheld || self.ledger.is_ended(&uid) {
                continue;
            }
            match self.ledger.try_lock_claim(&uid)? {
                Some(_lock) => self.hook.refresh(&self.specs, &specs::claim::file_name(&uid))?,
                None => is_complete = false,
            }
        }
        Ok(is_complete)
    }

    /// The device nodes that a container gets with this device. It needs no lock.
    pub fn numbers_of(
        &self,
        record: &Record,
        held: &HeldDevice,
    ) -> Result<Vec<device_cgroup::Device>, StateError> {
        Ok([self.base.numbers_of(held)?, specs::claim::numbers_of(&self.specs, &record.uid, held)].concat())
    }

    fn write_spec(&self, record: &Record, node: Option<&NodeSnapshot>) -> Result<(), StateError> {
        let name = specs::claim::file_name(&record.uid);
        // Without a scan, nothing shows that the reason for a refusal has passed.
        if node.is_none()
            && self.specs.read(&name).ok().flatten().is_some_and(|spec| specs::claim::refuses(&spec))
        {
            return Ok(());
        }
        let (faults, device_plugins) = (self.faults.borrow().clone(), self.find_device_plugins());
        let refusal = |device: &HeldDevice| {
            device.check(&faults, &device_plugins, node).err().map(|cause| cause.to_string())
        };
        let Some(spec) = specs::claim::spec(record, node, &self.setup_hook, refusal) else { return Ok(()) };
        Ok(self.specs.write(&name, &self.hook.apply(spec)).map(drop)?)
    }

    pub(super) fn find_device_plugins(&self) -> DevicePlugins {
        self.device_plugins.as_ref().map(|finder| finder.find()).unwrap_or_default()
    }

    /// The claim's record. A damaged one is set aside, and replaced by what can be salvaged.
    pub(super) fn repaired_record(&self, uid: &str) -> Result<Option<Record>, StateError> {
        let damage = match self.ledger.read_as_stored(uid) {
            Err(StateError::Record(_, damage @ Unreadable::Damaged(_))) => damage,
            other => return other,
        };
        let record = self.ledger.salvage(uid)?;
        let remedy = match record.salvaged {
            false => "its copy takes its place",
            true => "it has no copy, so all of its GPUs count as held until the claim ends",
        };
        // On a full disk the damaged file stays, and every reader salvages it again.
        let stored =
            self.ledger.set_aside(uid).and_then(|place| self.ledger.write_record(&record).map(|()| place));
        let fate = stored.map_or_else(
            |error| error.to_string(),
            |place| format!("It is set aside as {}", place.display()),
        );
        self.events.warn(
            "RecordDamaged",
            &format!("the record of claim {}: {damage}; {remedy}. {fate}", record.title()),
        );
        Ok(Some(record))
    }

    pub(super) fn boot_id(&self) -> String {
        self.kernel.boot_id().unwrap_or_default()
    }
}
