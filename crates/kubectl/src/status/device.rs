//! A compact form of one published device, since a large cluster has 200,000 of them.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashSet};
use std::hash::Hash;
use std::rc::Rc;

use api::Quantity;
use api::cluster::is_about_health;
use k8s_openapi::api::resource::v1::{self, DeviceCapacity, DeviceTaint};

use super::counters::{Amounts, Counters, amount, slot};
use crate::gpu_driver::DRIVER;
use crate::selector::Subject;

pub struct Device {
    pub name: Rc<str>,
    pub product: Option<Rc<str>>,
    pub profile: Option<Rc<str>>,
    pub uuid: Option<Rc<str>>,
    pub parent_uuid: Option<Rc<str>>,
    pub pci_address: Option<Rc<str>>,
    /// One bit for each of the GPU's memory slices that the device occupies.
    pub slots: u64,
    /// What the device consumes from each counter set.
    pub consumes: Box<[(Rc<str>, Rc<Counters>)]>,
    pub taints: Box<[DeviceTaint]>,
    /// `Some` if several claims may share the device.
    pub shares: Option<Box<Shares>>,
    /// The properties that pending claims' selectors use.
    pub selectable: Rc<Subject>,
    /// The properties that pending claims' constraints use. These often include a UUID, so keeping them apart lets
    /// devices share one `selectable`.
    pub constrainable: Rc<Subject>,
    pub memory_bytes: Option<u64>,
    pub usage: Usage,
    /// Whether it has a holder that is not known to be idle.
    pub is_working: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    Unused,
    Shared,
    Exclusive,
}

pub struct Shares {
    pub capacity: Rc<BTreeMap<String, DeviceCapacity>>,
    pub left: Amounts,
}

/// Converts published devices to the compact form, in which equal values share one allocation.
#[derive(Default)]
pub struct Compactor<'a> {
    selected_names: HashSet<&'a str>,
    constrained_names: HashSet<&'a str>,
    texts: HashSet<Rc<str>>,
    counters: HashSet<Rc<Counters>>,
    subjects: HashSet<Rc<Subject>>,
    /// The previous device's capacity. The type can't be hashed, but consecutive devices nearly always have the same.
    last_capacity: Rc<BTreeMap<String, DeviceCapacity>>,
}

impl<'a> Compactor<'a> {
    pub fn keeping(selected_names: HashSet<&'a str>, constrained_names: HashSet<&'a str>) -> Self {
        Self { selected_names, constrained_names, ..Self::default() }
    }

    pub fn compact(&mut self, driver: &str, device: v1::Device) -> Device {
        let [selectable, constrainable] = [&self.selected_names, &self.constrained_names].map(|names| {
            intern(&mut self.subjects, Subject::of(driver, &device, |name| names.contains(name)))
        });
        let [product, profile, uuid, parent_uuid, pci_address] =
            ["productName", "profile", "uuid", "parentUUID", "resource.kubernetes.io/pciBusID"].map(|name| {
                Some(intern(&mut self.texts, device.attributes.as_ref()?.get(name)?.string.as_deref()?))
            });
        let consumes = device.consumes_counters.into_iter().flatten().map(|consumption| {
            let counters = intern(&mut self.counters, Counters::of(consumption.counters));
            (intern(&mut self.texts, consumption.counter_set), counters)
        });
        let consumes: Box<[_]> = consumes.collect();
        let capacity = device.capacity.unwrap_or_default();
        let slots = capacity.keys().filter_map(|name| slot(name, "memorySlice"));
        Device {
            memory_bytes: capacity.get("memory").and_then(|memory| amount(&memory.value.0).units()),
            is_working: false,
            name: intern(&mut self.texts, device.name),
            product,
            profile,
            uuid,
            parent_uuid,
            pci_address,
            slots: slots
                .chain(consumes.iter().map(|(_, counters)| counters.slots))
                .fold(0, |all, bits| all | bits),
            consumes,
            taints: device.taints.unwrap_or_default().into(),
            shares: selectable.is_shareable.then(|| self.shares(capacity).into()),
            selectable,
            constrainable,
            usage: Usage::Unused,
        }
    }

    fn shares(&mut self, capacity: BTreeMap<String, DeviceCapacity>) -> Shares {
        let left =
            capacity.iter().map(|(name, capacity)| (name.clone(), amount(&capacity.value.0))).collect();
        if *self.last_capacity != capacity {
            self.last_capacity = capacity.into();
        }
        Shares { capacity: self.last_capacity.clone(), left }
    }
}

/// Returns the shared copy of a value, and adds it if it is new.
fn intern<T: Eq + Hash + ?Sized>(known: &mut HashSet<Rc<T>>, value: impl Borrow<T> + Into<Rc<T>>) -> Rc<T> {
    known.get(value.borrow()).cloned().unwrap_or_else(|| {
        let value = value.into();
        known.insert(value.clone());
        value
    })
}

impl Shares {
    /// Whether enough capacity is left for the smallest share that the request policies allow.
    pub fn has_room(&self) -> bool {
        self.capacity.values().zip(self.left.values()).all(|(capacity, left)| {
            let range = capacity.request_policy.as_ref().and_then(|policy| policy.valid_range.as_ref());
            range.map_or(*left > Quantity::ZERO || capacity.value.0 == "0", |range| {
                *left >= amount(&range.min.0)
            })
        })
    }
}

impl Device {
    /// The taints that keep claims off the device, unless the claims tolerate them.
    pub fn blocking_taints(&self) -> impl Iterator<Item = &DeviceTaint> {
        self.taints.iter().filter(|taint| ["NoSchedule", "NoExecute"].contains(&taint.effect.as_str()))
    }

    pub fn is_unhealthy(&self) -> bool {
        self.blocking_taints().any(|taint| is_about_health(DRIVER, taint))
    }
}

/// Formats a taint as kubectl does: `gpu.nvidia.com/xid=79:NoSchedule`.
pub fn describe(taint: &DeviceTaint) -> String {
    let value = taint.value.as_ref().filter(|value| !value.is_empty()).map(|value| format!("={value}"));
    format!("{}{}:{}", taint.key, value.unwrap_or_default(), taint.effect)
}
