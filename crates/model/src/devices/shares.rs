//! Devices that several claims may have at once, with the scheduler counting what each takes.

use std::num::NonZeroU16;
use std::str::FromStr;

use k8s_openapi::api::resource::v1::{
    CapacityRequestPolicy, CapacityRequestPolicyRange, Device, DeviceCapacity,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kubelet_plugin::binary_quantity;

const MIB: u64 = 1 << 20;

/// What the scheduler counts, as consumable capacity, on a device that several claims may share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shares {
    Disabled,
    /// Memory is counted, and a request that names no amount takes all of it.
    Memory,
    /// Memory is counted, but a request that names no amount takes none.
    Unlimited,
    /// Like `Unlimited`, but the device also has this many shares. A request takes one share unless it asks for more.
    Count(NonZeroU16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MpsForShares {
    /// Only a claim that asks for MPS gets it.
    Off,
    /// Clients with another user ID wait until those before them have ended.
    SingleUser,
    /// Clients of all users run at once.
    MultiUser,
}

impl FromStr for Shares {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" | "disabled" => Ok(Self::Disabled),
            "memory" => Ok(Self::Memory),
            "unlimited" => Ok(Self::Unlimited),
            count => count
                .parse()
                .map(Self::Count)
                .or(Err("expected memory, unlimited, disabled or a number from 1 to 65535")),
        }
    }
}

/// Lets several claims share the device. With `Shares::Memory`, a device whose memory size is unknown stays exclusive.
/// A VFIO device always does.
pub fn make_shareable(device: &mut Device, shares: Shares) {
    if super::is_vfio(&device.name) {
        return;
    }
    let capacities = device.capacity.get_or_insert_default();
    let bytes =
        capacities.get("memory").and_then(|memory| memory.value.0.parse::<api::Quantity>().ok()?.units());
    if shares == Shares::Disabled || shares == Shares::Memory && bytes.is_none() {
        device.capacity.take_if(|capacities| capacities.is_empty());
        return;
    }
    // Without a policy, a request would take all of each capacity that it does not name.
    for capacity in capacities.values_mut() {
        capacity.request_policy = Some(policy(number(0), number(0), None, None));
    }
    if let Some(bytes) = bytes {
        let (all, step) = (binary_quantity(bytes / MIB * MIB), binary_quantity(MIB));
        let (default, min) =
            if shares == Shares::Memory { (all.clone(), step.clone()) } else { (number(0), number(0)) };
        let request_policy = Some(policy(default, min, Some(all.clone()), Some(step)));
        capacities.insert("memory".into(), DeviceCapacity { value: all, request_policy });
    }
    if let Shares::Count(count) = shares {
        // The API server requires `min + step` to fit in the capacity, so a count of 1 gets no step.
        let (all, step) = (number(count.get()), (count.get() > 1).then(|| number(1)));
        let request_policy = Some(policy(number(1), number(1), Some(all.clone()), step));
        capacities.insert("shares".into(), DeviceCapacity { value: all, request_policy });
    }
    device.capacity.take_if(|capacities| capacities.is_empty());
    device.allow_multiple_allocations = Some(true);
}

fn policy(
    default: Quantity,
    min: Quantity,
    max: Option<Quantity>,
    step: Option<Quantity>,
) -> CapacityRequestPolicy {
    let valid_range = Some(CapacityRequestPolicyRange { min, max, step });
    CapacityRequestPolicy { default: Some(default), valid_range, valid_values: None }
}

/// Formats a count in the API server's canonical form, in which 2000 is `2k`.
fn number(amount: u16) -> Quantity {
    Quantity(if amount > 0 && amount.is_multiple_of(1000) {
        format!("{}k", amount / 1000)
    } else {
        amount.to_string()
    })
}
