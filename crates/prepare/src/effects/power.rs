//! The power limit and the locked clocks of a GPU that one claim has to itself.

use model::plan::Draft;
use model::record::{FoundPower, HeldDevice, HeldPower, Record};
use node::NodeSnapshot;
use nvidia::{Bounds, PowerChange, PowerRanges, SettingError};

use super::effect::{DriverNeed, Effect};
use super::share::fraction_of;
use crate::context::Context;
use crate::error::Error;

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(
        "powerLimitWatts and lockedClocks are off on this node; set the Helm value powerSettings.enabled=true, or remove them"
    )]
    Off,
    #[error(
        "powerLimitWatts and lockedClocks act on all of {0}, and the claim has only a share of it; request the whole GPU"
    )]
    Shared(String),
    #[error("{1} has no control for {0}; remove that field")]
    Unsupported(&'static str, String),
    #[error("{field} is outside the {min} to {max} that {device} allows; choose a value in that range")]
    OutOfRange { field: &'static str, device: String, min: u32, max: u32 },
    #[error("{0} is above the administrator's limit of {1}; choose a lower value")]
    AboveLimit(&'static str, u32),
}

const WATTS: &str = "powerLimitWatts";
const GRAPHICS: &str = "lockedClocks.graphicsMHz";

pub struct Power;

impl Effect for Power {
    fn plan(&self, Context { policy, .. }: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        for ((device, entry), result) in draft.devices.iter_mut().zip(draft.configs).zip(draft.results) {
            let Some(config) = entry.and_then(|entry| entry.config.power()) else { continue };
            let bounds = |(min, max)| Bounds { min, max };
            let is_shared = |gpu| fraction_of(*policy, device, result, gpu).is_some();
            let too_fast = policy
                .max_graphics_mhz
                .filter(|limit| config.graphics_mhz.is_some_and(|(_, max)| max > *limit));
            match too_fast {
                _ if !policy.allows_power_settings => return Err(refused(Refusal::Off)),
                _ if draft.inventory.gpu(&device.uuid).is_some_and(is_shared) => {
                    return Err(refused(Refusal::Shared(device.name.clone())));
                }
                Some(limit) => return Err(refused(Refusal::AboveLimit(GRAPHICS, limit))),
                None => {}
            }
            device.power = Some(HeldPower {
                milliwatts: config.limit_watts.map(|watts| watts * 1000),
                graphics_mhz: config.graphics_mhz.map(bounds),
                memory_mhz: config.memory_mhz.map(bounds),
                ..Default::default()
            });
        }
        Ok(())
    }

    fn apply(&self, context: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        let mut has_found_any = false;
        for device in record.devices.iter_mut().filter(|device| found(device, &node.driver_load).is_none()) {
            let Some(power) = &mut device.power else { continue };
            let ranges =
                node.settings(&device.uuid).power_ranges().map_err(|cause| failed(&device.name, cause))?;
            check(power, &ranges, &device.name).map_err(refused)?;
            power.found = Some(FoundPower {
                driver_load: node.driver_load.clone(),
                milliwatts: ranges.limit_milliwatts,
            });
            has_found_any = true;
        }
        if has_found_any {
            context.store.claims.write(record)?;
        }
        set_wanted(record, node)
    }

    /// Without persistence mode, a GPU forgets these settings whenever no process has it open.
    fn maintain(&self, context: &Context, record: &Record, node: Option<&NodeSnapshot>) -> Result<(), Error> {
        let Some(node) = node else { return Ok(()) };
        let is_healthy = |device: &HeldDevice| context.faults.borrow().of(&device.uuid).next().is_none();
        if record.devices.iter().any(|device| device.power.is_some()) && record.devices.iter().all(is_healthy)
        {
            let (_gpus, mut latest) = (context.store.claims.lock_gpus(record)?, record.clone());
            latest.devices.iter_mut().try_for_each(|device| follow_administrator(device, node))?;
            if latest != *record {
                context.store.claims.write(&latest)?;
            }
            set_wanted(&latest, node)?;
        }
        Ok(())
    }

    fn undo_needs(&self, context: &Context, record: &Record) -> DriverNeed {
        let is_changed = |device: &HeldDevice| {
            device.power.is_some() && found(device, &context.kernel.driver_load()).is_some()
        };
        if record.devices.iter().any(is_changed) { DriverNeed::Required } else { DriverNeed::None }
    }

    fn undo(&self, _: &Context, record: &mut Record, node: &NodeSnapshot) -> Result<(), Error> {
        let mut outcome = Ok(());
        for device in &mut record.devices {
            let is_current = follow_administrator(device, node).map_err(|cause| outcome = Err(cause)).is_ok();
            let Some((power, found)) = found(device, &node.driver_load) else { continue };
            let limit = power.milliwatts.and(found.milliwatts).filter(|_| is_current).map(PowerChange::Limit);
            let unlocks = [
                power.graphics_mhz.and(Some(PowerChange::GraphicsClock(None))),
                power.memory_mhz.and(Some(PowerChange::MemoryClock(None))),
            ];
            for change in unlocks.into_iter().chain([limit]).flatten() {
                match node.settings(&device.uuid).change_power(change) {
                    Ok(()) | Err(SettingError::NotSupported(_)) => {}
                    Err(cause) => outcome = Err(failed(&device.name, cause)),
                }
            }
        }
        outcome
    }
}

/// The device's settings, if they have been checked and recorded for this load of the driver.
fn found<'a>(device: &'a HeldDevice, driver_load: &str) -> Option<(&'a HeldPower, &'a FoundPower)> {
    let power = device.power.as_ref()?;
    Some((power, power.found.as_ref().filter(|found| found.driver_load == driver_load)?))
}

/// The power limit that the claim sets, which is never above the administrator's.
fn own_limit(power: &HeldPower) -> Option<u32> {
    power.milliwatts.min(power.found.as_ref()?.milliwatts)
}

/// If the GPU has a lower limit than before the claim, and the claim has not set it, that is the administrator's new one.
fn follow_administrator(device: &mut HeldDevice, node: &NodeSnapshot) -> Result<(), Error> {
    let Some(own) = found(device, &node.driver_load).and_then(|(power, _)| own_limit(power)) else {
        return Ok(());
    };
    let ranges = node.settings(&device.uuid).power_ranges().map_err(|cause| failed(&device.name, cause))?;
    let found = device.power.as_mut().and_then(|power| power.found.as_mut());
    if let Some((found, now)) = found.zip(ranges.limit_milliwatts.filter(|now| *now != own)) {
        found.milliwatts = found.milliwatts.min(Some(now));
    }
    Ok(())
}

fn set_wanted(record: &Record, node: &NodeSnapshot) -> Result<(), Error> {
    for device in &record.devices {
        let Some((power, _)) = found(device, &node.driver_load) else { continue };
        let changes = [
            own_limit(power).map(PowerChange::Limit),
            power.graphics_mhz.map(|range| PowerChange::GraphicsClock(Some(range))),
            power.memory_mhz.map(|range| PowerChange::MemoryClock(Some(range))),
        ];
        for change in changes.into_iter().flatten() {
            node.settings(&device.uuid).change_power(change).map_err(|cause| failed(&device.name, cause))?;
        }
    }
    Ok(())
}

/// The power limit that the GPU has before the claim is the administrator's.
fn check(power: &HeldPower, ranges: &PowerRanges, device: &str) -> Result<(), Refusal> {
    let milliwatts = power.milliwatts.map(|limit| Bounds { min: limit, max: limit });
    for (field, wanted, allowed, unit) in [
        (WATTS, milliwatts, ranges.limit_milliwatts.and(ranges.milliwatts), 1000),
        (GRAPHICS, power.graphics_mhz, ranges.graphics_mhz, 1),
        ("lockedClocks.memoryMHz", power.memory_mhz, ranges.memory_mhz, 1),
    ] {
        let Some(wanted) = wanted else { continue };
        let allowed = allowed.ok_or_else(|| Refusal::Unsupported(field, device.into()))?;
        if !allowed.contains(wanted) {
            let (min, max) = (allowed.min.div_ceil(unit), allowed.max / unit);
            return Err(Refusal::OutOfRange { field, device: device.into(), min, max });
        }
    }
    match ranges.limit_milliwatts.filter(|limit| power.milliwatts > Some(*limit)) {
        Some(limit) => Err(Refusal::AboveLimit(WATTS, limit / 1000)),
        None => Ok(()),
    }
}

fn refused(refusal: Refusal) -> Error {
    Error::Refused(refusal.into())
}

fn failed(device: &str, cause: SettingError) -> Error {
    Error::Gpu(format!("cannot change the power settings of {device}: {cause}").into())
}
