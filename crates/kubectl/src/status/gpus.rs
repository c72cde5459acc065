//! Summarises each GPU: its state, its MIG slots and what can still be allocated from it.

use std::collections::{BTreeMap, BTreeSet};

use api::cluster::is_vfio;
use serde::Serialize;

use super::cluster::Pool;
use super::counters::{Amounts, Counters};
use super::device::{Device, Shares, Usage, describe};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Gpu<'a> {
    pub node: &'a str,
    pub name: &'a str,
    pub product: Option<&'a str>,
    pub uuid: Option<&'a str>,
    pub state: State,
    /// Why the GPU is out of service, as its Node says.
    pub reason: Option<&'a str>,
    /// Whether the GPU is held, and none of its holders has done any work lately.
    pub idle: bool,
    pub taints: BTreeSet<String>,
    /// Empty without MIG.
    pub slots: Vec<Slot<'a>>,
    /// How many more devices of each profile, or of `gpu` or `vfio`, would fit. The profiles compete for the same slots.
    pub free: BTreeMap<&'a str, usize>,
    /// The remaining capacity of each shareable device of which some claim has a share.
    pub capacity_left: BTreeMap<&'a str, &'a Amounts>,
    /// The MIG profile and the remaining capacity of those of them that have room for another share.
    #[serde(skip)]
    pub open_shares: Vec<(Option<&'a str>, &'a Amounts)>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Free,
    PartlyHeld,
    Held,
    Unhealthy,
    /// Not allocatable, for a reason that no other state has.
    #[default]
    Unavailable,
    Maintenance,
    Excluded,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Free => "free",
            Self::PartlyHeld => "partly held",
            Self::Held => "held",
            Self::Unhealthy => "unhealthy",
            Self::Unavailable => "unavailable",
            Self::Maintenance => "in maintenance",
            Self::Excluded => "excluded",
        }
    }
}

#[derive(Serialize)]
pub struct Slot<'a> {
    pub state: State,
    /// The device that occupies this slot, if a claim holds it or it is an existing partition.
    pub device: Option<&'a str>,
}

/// The GPUs of a node's pool, in the order of their numbers.
pub fn of<'a>(node: &'a str, pool: &'a Pool) -> impl Iterator<Item = Gpu<'a>> {
    let mut gpus = BTreeMap::<_, Vec<_>>::new();
    for device in &pool.devices {
        // A VFIO device belongs to the GPU at its address, unless that GPU is published only for VFIO.
        let is_twin = |other: &&Device| !is_vfio(&other.name) && other.pci_address == device.pci_address;
        let twin = is_vfio(&device.name).then(|| pool.devices.iter().find(is_twin)).flatten();
        let name = &*twin.unwrap_or(device).name;
        let name = name.split_once("-mig-").map_or(name, |(gpu, _)| gpu);
        gpus.entry((name.len(), name)).or_default().push(device);
    }
    gpus.into_iter().map(move |((_, name), devices)| Gpu::new(node, name, pool, &devices))
}

impl<'a> Gpu<'a> {
    /// Why the GPU is out of service.
    pub fn why(&self) -> String {
        self.reason.map_or_else(|| Vec::from_iter(self.taints.iter().cloned()).join(" "), String::from)
    }

    fn new(node: &'a str, name: &'a str, pool: &'a Pool, devices: &[&'a Device]) -> Self {
        let open: Vec<_> = devices.iter().copied().filter(|device| is_open(pool, device)).collect();
        let is_used = devices.iter().any(|device| device.usage != Usage::Unused);
        let state = match (is_used, open.is_empty()) {
            _ if devices.iter().any(|device| device.is_unhealthy()) => State::Unhealthy,
            (false, false) => State::Free,
            (true, false) => State::PartlyHeld,
            (true, true) => State::Held,
            (false, true) => State::Unavailable,
        };
        let slot_count = u64::BITS - devices.iter().fold(0, |all, device| all | device.slots).leading_zeros();
        let shared = devices.iter().filter(|device| device.usage == Usage::Shared);
        Self {
            node,
            name,
            product: devices.iter().find_map(|device| device.product.as_deref()),
            uuid: devices.iter().find_map(|device| device.parent_uuid.as_deref().or(device.uuid.as_deref())),
            state,
            reason: None,
            idle: is_used && devices.iter().all(|device| !device.is_working),
            open_shares: shared
                .clone()
                .filter(|it| is_open(pool, it))
                .filter_map(|it| Some((it.profile.as_deref(), &it.shares.as_ref()?.left)))
                .collect(),
            taints: devices.iter().flat_map(|device| &device.taints).map(describe).collect(),
            slots: (0..slot_count).map(|number| Slot::new(1 << number, devices, &open)).collect(),
            free: room(pool, &open),
            capacity_left: shared.filter_map(|it| Some((&*it.name, &it.shares.as_ref()?.left))).collect(),
        }
    }
}

/// Whether one more claim with no tolerations could get the device, or a share of it.
pub fn is_open(pool: &Pool, device: &Device) -> bool {
    let has_share_left =
        device.usage == Usage::Shared && device.shares.as_deref().is_some_and(Shares::has_room);
    (device.usage == Usage::Unused || has_share_left)
        && device.blocking_taints().next().is_none()
        && pool.has_counters_for(device)
}

/// Counts unused devices as if they were allocated one by one: a `+me` profile has many placements, but fits only once.
fn room<'a>(pool: &Pool, open: &[&'a Device]) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    let mut left = BTreeMap::<_, Counters>::new();
    for device in open.iter().filter(|device| device.usage == Usage::Unused) {
        let profile = device.profile.as_deref().unwrap_or(if is_vfio(&device.name) { "vfio" } else { "gpu" });
        let fits = device.consumes.iter().all(|(name, needed)| {
            let Some(set) = pool.counter_sets.get(&**name) else { return false };
            let left = left.entry((profile, name)).or_insert_with(|| set.left.clone());
            left.covers(needed).then(|| left.take(needed)).is_some()
        });
        *counts.entry(profile).or_default() += usize::from(fits);
    }
    counts
}

impl<'a> Slot<'a> {
    fn new(bit: u64, devices: &[&'a Device], open: &[&Device]) -> Self {
        let here = || devices.iter().filter(move |device| device.slots & bit != 0);
        let held = here().find(|device| device.usage != Usage::Unused);
        let state = match held {
            Some(device) if device.is_unhealthy() => State::Unhealthy,
            Some(device) if open.iter().any(|other| other.name == device.name) => State::PartlyHeld,
            Some(_) => State::Held,
            None if open.iter().any(|device| device.slots & bit != 0) => State::Free,
            None if here().any(|device| device.is_unhealthy()) => State::Unhealthy,
            None => State::Unavailable,
        };
        let device = held.or_else(|| here().find(|device| device.consumes.is_empty()));
        Self { state, device: device.map(|device| &*device.name) }
    }
}
