//! A claim's share of a device: the variables that tell it to a container, and the optional hard memory limit.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use api::Quantity;
use cdi::ContainerEdits;
use driver_volume::DriverVersion;
use k8s_openapi::api::resource::v1::DeviceRequestAllocationResult;
use model::devices::{Shares, can_partition};
use model::plan::Draft;
use model::record::{HeldDevice, HeldShare, Record};
use nvidia::{Gpu, Inventory};

use super::effect::Effect;
use crate::context::{Context, Policy};
use crate::error::Error;

const FIRST_WITH_MEMORY_LIMITS: u32 = 615;

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(
        "shares have hard memory limits on this node, and the NVIDIA driver has none for a MIG partition such as {0}; request the whole partition"
    )]
    Partition(String),
    #[error(
        "shares have hard memory limits on this node, which need NVIDIA driver {FIRST_WITH_MEMORY_LIMITS} or later; upgrade it, or unset the Helm value hardMemoryLimits"
    )]
    OldDriver,
}

pub struct Share;

impl Effect for Share {
    fn plan(&self, context: &Context, draft: &mut Draft<'_>) -> Result<(), Error> {
        let fraction = |(device, result): (&HeldDevice, &&DeviceRequestAllocationResult)| {
            let gpu = draft.inventory.gpu(&device.uuid).filter(|_| !device.admin_access)?;
            Some((device.name.clone(), fraction_of(context.policy, device, result, gpu)?))
        };
        let fractions = Vec::from_iter(draft.devices.iter().zip(draft.results).filter_map(fraction));
        for device in draft.devices.iter_mut().filter(|device| !device.admin_access) {
            let own = Vec::from_iter(
                fractions.iter().filter(|(name, _)| *name == device.name).map(|(_, part)| part),
            );
            let memory_mib =
                NonZeroU64::new(own.iter().filter_map(|part| part.memory_mib).map(NonZeroU64::get).sum());
            let percentage =
                own.iter().filter_map(|part| part.percentage).reduce(|a, b| a.saturating_add(b).min(100));
            let is_hard_limit = context.policy.hard_memory_limits && memory_mib.is_some();
            if is_hard_limit {
                check_limit(device, draft.inventory).map_err(|refusal| Error::Refused(refusal.into()))?;
            }
            let share = HeldShare { percentage, memory_mib, is_hard_limit, ..Default::default() };
            device.share = Some(share).filter(|share| *share != HeldShare::default());
        }
        Ok(())
    }

    fn cdi_edits(&self, device: &HeldDevice, edits: &mut ContainerEdits) {
        let Some(share) = &device.share else { return };
        let name = device.variable_suffix();
        edits.env.extend(share.memory_mib.map(|mib| format!("GPU_DRA_SHARE_MEMORY_MIB_{name}={mib}")));
        edits
            .env
            .extend(share.percentage.map(|percentage| format!("GPU_DRA_SHARE_PERCENT_{name}={percentage}")));
    }

    fn hooks(&self, context: &Context, record: &Record) -> Vec<Vec<String>> {
        let limited =
            record.owned().filter(|device| device.hard_limit_mib().is_some()).map(|device| &device.name);
        let hook = |device: &String| {
            let socket = context.store.limits_socket();
            hook::LimitMemory { socket, claim: record.uid.clone(), device: device.clone() }.to_arguments()
        };
        BTreeSet::from_iter(limited).into_iter().map(hook).collect()
    }
}

fn check_limit(device: &HeldDevice, inventory: &Inventory) -> Result<(), Refusal> {
    let version = inventory.driver_version.as_deref().and_then(DriverVersion::parse);
    match device.kind.partition() {
        Some(_) => Err(Refusal::Partition(device.name.clone())),
        None if version.is_some_and(|version| version.major() < FIRST_WITH_MEMORY_LIMITS) => {
            Err(Refusal::OldDriver)
        }
        None => Ok(()),
    }
}

/// One allocation's part of a device that other claims may also use.
#[derive(Clone, Copy, Default)]
pub struct Fraction {
    pub percentage: Option<u8>,
    pub memory_mib: Option<NonZeroU64>,
}

/// Returns `None` if the allocation leaves nothing of the device for other claims.
pub fn fraction_of(
    policy: Policy,
    device: &HeldDevice,
    result: &DeviceRequestAllocationResult,
    gpu: &Gpu,
) -> Option<Fraction> {
    result.share_id.as_ref()?;
    let consumed =
        |name: &str| result.consumed_capacity.as_ref()?.get(name)?.0.parse::<Quantity>().ok()?.units();
    let (asked_mib, total_mib) =
        (consumed("memory").unwrap_or(0) >> 20, published_mib(device, gpu, policy.on_demand));
    let (part, whole) = match (policy.shares, consumed("shares")) {
        (Shares::Count(all), Some(shares)) => (shares, all.get().into()),
        (Shares::Unlimited, _) => {
            return Some(Fraction { percentage: None, memory_mib: NonZeroU64::new(asked_mib) });
        }
        _ => (asked_mib, total_mib),
    };
    (part < whole).then(|| Fraction {
        percentage: (100 * part).div_ceil(whole).try_into().ok().filter(|percentage| *percentage > 0),
        memory_mib: NonZeroU64::new(asked_mib).or(NonZeroU64::new(total_mib * part / whole)),
    })
}

/// A whole GPU that can be partitioned on demand is published with its largest profile's memory, which is a little less.
fn published_mib(device: &HeldDevice, gpu: &Gpu, on_demand: bool) -> u64 {
    let profiles = gpu.mig.profiles.iter();
    match device.kind.partition() {
        Some(partition) => {
            let placed = profiles.filter(|profile| profile.placements.contains(&partition.placement));
            placed.map(|profile| profile.resources.memory_mib).min().unwrap_or(0)
        }
        None => {
            let largest = profiles.map(|profile| profile.resources.memory_mib).max();
            largest
                .filter(|_| on_demand && can_partition(gpu))
                .or(gpu.memory_bytes.map(|bytes| bytes >> 20))
                .unwrap_or(0)
        }
    }
}
