//! Sets a GPU's time slice and compute mode to what the claims that hold it ask for.
//!
//! A setting's original value is saved and synced to disk before the setting is changed.

use std::collections::BTreeSet;

use api::{Config, Interval};
use model::plan::Draft;
use model::record::{DeviceKind, Record};
use node::NodeSnapshot;
use nvidia::{ComputeMode, SettingError, TimeSlice};
use store::{GpuSettings, Store};

use super::effect::{DriverNeed, Effect};
use crate::context::Context;
use crate::error::Error;

const TIME_SLICING_IS_OFF: &str =
    "sharing.strategy is TimeSlicing, which the feature gate TimeSlicingSettings=false forbids on this node";

pub struct GpuSettingsEffect;

impl Effect for GpuSettingsEffect {
    fn plan(&self, context: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        for (device, entry) in draft.devices.iter_mut().zip(draft.configs) {
            device.time_slice = entry.map(|entry| &entry.config).and_then(Config::interval).map(time_slice);
            if device.time_slice.is_some() && !context.policy.allows_time_slicing {
                return Err(Error::Refused(TIME_SLICING_IS_OFF.into()));
            }
        }
        Ok(())
    }

    /// This does not start NVML if the claim has no sharing config and its GPUs have nothing to restore.
    fn apply(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        let asking = record.owned().filter(|device| device.has_sharing()).map(|device| device.uuid.as_str());
        let gpus = BTreeSet::from_iter(asking.chain(changed_gpus(context, record)));
        gpus.into_iter().try_for_each(|gpu| reconcile(&context.store, gpu, node))
    }

    fn needs_detach(&self, context: &Context, record: &Record) -> bool {
        changed_gpus(context, record).next().is_some()
    }

    fn undo_needs(&self, context: &Context, record: &Record) -> DriverNeed {
        if self.needs_detach(context, record) { DriverNeed::Required } else { DriverNeed::None }
    }

    fn undo(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        changed_gpus(context, record).try_for_each(|gpu| reconcile(&context.store, gpu, node))
    }

    /// Restores the GPUs that no claim holds, and drops settings that were saved under an earlier load of the driver.
    fn sweep(&self, Context { store, .. }: &Context, node: Option<&NodeSnapshot>) -> Result<(), Error> {
        let Some(node) = node else { return Ok(()) };
        let sweep = |gpu: &String| {
            let _lock = store.claims.lock_gpu(gpu)?;
            if store.saved_settings.get(gpu, || node.driver_load.clone()) == GpuSettings::default() {
                return Ok(store.saved_settings.set(gpu, &node.driver_load, GpuSettings::default())?);
            }
            // While a claim holds the GPU, that claim's prepare and release reconcile it.
            let is_idle = node.inventory.gpu(gpu).is_some() && store.claims.holders(gpu)?.is_empty();
            if is_idle { reconcile(store, gpu, node) } else { Ok(()) }
        };
        store.saved_settings.gpus()?.iter().map(sweep).fold(Ok(()), Result::and)
    }
}

/// The claim's GPUs that have a setting to restore.
fn changed_gpus<'a>(context: &'a Context, record: &'a Record) -> impl Iterator<Item = &'a str> {
    let saved = |gpu: &str| context.store.saved_settings.get(gpu, || context.kernel.driver_load());
    record.owned_gpus().into_iter().filter(move |gpu| saved(gpu) != GpuSettings::default())
}

/// Applies the settings that a GPU's holders want, and restores those that none wants. The caller holds the GPU's lock.
fn reconcile(store: &Store, gpu: &str, node: &NodeSnapshot) -> Result<(), Error> {
    let mut holders = store.claims.records_on(gpu)?;
    holders.retain(|record| !store.pending_releases.contains(&record.uid));
    // The settings that a salvaged or adopted claim asked for are unknown, so nothing is restored while one exists.
    let may_restore = !holders.iter().any(|record| record.salvaged || record.is_adopted());
    let devices = holders.iter().flat_map(|record| record.owned()).filter(|device| device.uuid == gpu);
    let time_slice = devices.clone().find_map(|device| device.time_slice);
    // In exclusive mode, a program that bypasses the MPS daemon fails instead of running without limits.
    let is_exclusive = devices.clone().any(|device| device.mps.is_some() && device.kind == DeviceKind::Gpu);

    let card = node.settings(gpu);
    let tuner = Tuner { store, gpu, driver_load: &node.driver_load, may_restore };
    let slice = tuner.reconcile(
        time_slice,
        |s| &mut s.time_slice,
        || card.time_slice(),
        |to| card.set_time_slice(to),
    );
    let mode = is_exclusive.then_some(ComputeMode::ExclusiveProcess);
    let mode = tuner.reconcile(
        mode,
        |s| &mut s.compute_mode,
        || card.compute_mode(),
        |to| card.set_compute_mode(to),
    );
    let outcome = match slice {
        // An older card supports only the default time slice, so asking for the default is not an error.
        Err(Failure::Gpu(SettingError::NotSupported(_))) if time_slice == Some(TimeSlice::Default) => mode,
        _ => slice.and(mode),
    };
    outcome.map_err(|failure| match failure {
        Failure::Gpu(cause) => Error::Gpu(format!("cannot change the settings of {gpu}: {cause}").into()),
        Failure::Store(cause) => cause.into(),
    })
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum Failure {
    Gpu(#[from] SettingError),
    Store(#[from] store::Error),
}

struct Tuner<'a> {
    store: &'a Store,
    gpu: &'a str,
    driver_load: &'a str,
    may_restore: bool,
}

impl Tuner<'_> {
    /// Reconciles one setting. If a value is wanted, it is set unless the GPU already has it. Otherwise any saved
    /// original is restored, and the GPU is left alone if there is none.
    fn reconcile<T: Copy + PartialEq>(
        &self,
        wanted: Option<T>,
        field: fn(&mut GpuSettings) -> &mut Option<T>,
        read: impl Fn() -> Result<T, SettingError>,
        set: impl Fn(T) -> Result<(), SettingError>,
    ) -> Result<(), Failure> {
        let mut earlier = self.store.saved_settings.get(self.gpu, || self.driver_load.into());
        let Some(wanted) = wanted else {
            let Some(original) = field(&mut earlier).take().filter(|_| self.may_restore) else {
                return Ok(());
            };
            match set(original) {
                Ok(()) | Err(SettingError::NotSupported(_)) => {}
                // The GPU still has the original value, so it probably refused the earlier change too.
                Err(_) if read().is_ok_and(|now| now == original) => {}
                Err(cause) => return Err(cause.into()),
            }
            return Ok(self.store.saved_settings.set(self.gpu, self.driver_load, earlier)?);
        };
        let now = read()?;
        if now == wanted {
            return Ok(());
        }
        field(&mut earlier).get_or_insert(now);
        self.store.saved_settings.set(self.gpu, self.driver_load, earlier)?;
        Ok(set(wanted)?)
    }
}

fn time_slice(interval: Interval) -> TimeSlice {
    match interval {
        Interval::Default => TimeSlice::Default,
        Interval::Short => TimeSlice::Short,
        Interval::Medium => TimeSlice::Medium,
        Interval::Long => TimeSlice::Long,
    }
}
