//! One GPU's partitions, and the rules by which the hardware allows or refuses a change.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::profile::Profile;
use super::shapes::Shape;

/// The capability minors below this are for managing and monitoring MIG.
const FIRST_MINOR: u32 = 3;
const MINORS_PER_INSTANCE: u32 = 9;
const MINORS_PER_GPU: u32 = MAX_INSTANCES * MINORS_PER_INSTANCE;
/// The IDs of a GPU's instances are below this.
pub const MAX_INSTANCES: u32 = 15;

/// A GPU's MIG state.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Mig {
    /// Whether it is in MIG mode.
    pub enabled: bool,
    /// The mode that its next reset gives it.
    pub pending: bool,
    /// Its GPU instances, by ID.
    pub instances: BTreeMap<u32, Instance>,
}

/// A GPU instance.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    /// Its profile. Only a workload's container does not know that.
    pub shape: Option<&'static Shape>,
    /// Its first memory slice.
    pub start: u32,
    /// The slices of each of its compute instances, by ID.
    pub computes: BTreeMap<u32, u32>,
    /// Whether a process runs on it.
    pub busy: bool,
}

/// Why the hardware says no.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The GPU is not in MIG mode.
    ModeIsOff,
    /// There is no such instance or placement.
    NoSuchThing,
    /// Other instances are in the way.
    NoRoom,
    /// A process, a client or a compute instance holds it.
    InUse,
}

impl Mig {
    /// Makes a GPU instance, and returns its ID.
    pub fn create(&mut self, card: &Profile, shape: &'static Shape, start: u32) -> Result<u32, Refusal> {
        if !self.enabled {
            return Err(Refusal::ModeIsOff);
        }
        let whole =
            card.shapes.last().filter(|_| shape.starts.contains(&start)).ok_or(Refusal::NoSuchThing)?;
        let others = || self.instances.values().filter_map(|other| Some((other.shape?, other.start)));
        let overlaps = others().any(|(other, at)| at < start + shape.size && start < at + other.size);
        let exceeds = |amount: &dyn Fn(&Shape) -> u32, limit| {
            others().map(|(s, _)| amount(s)).sum::<u32>() + amount(shape) > limit
        };
        if overlaps
            || exceeds(&|other| u32::from(other == shape), shape.max)
            || exceeds(&Shape::slices, whole.slices())
            || (0..5).any(|engine| exceeds(&|other| other.engines[engine], whole.engines[engine]))
        {
            return Err(Refusal::NoRoom);
        }
        // As on the card: the nodes of a binary tree over the memory, level by level.
        let usual = (whole.size / shape.size + start / shape.size).saturating_sub(1);
        // A recorded instance may have another's usual ID.
        let id = (usual..MAX_INSTANCES)
            .chain(0..usual.min(MAX_INSTANCES))
            .find(|id| !self.instances.contains_key(id));
        let id = id.ok_or(Refusal::NoRoom)?;
        self.instances
            .insert(id, Instance { shape: Some(shape), start, computes: BTreeMap::new(), busy: false });
        Ok(id)
    }

    /// Makes a compute instance, and returns its ID.
    pub fn create_compute(&mut self, instance: u32, slices: u32) -> Result<u32, Refusal> {
        let instance = self.instances.get_mut(&instance).ok_or(Refusal::NoSuchThing)?;
        if instance.computes.values().sum::<u32>() + slices > instance.shape.map_or(0, Shape::slices) {
            return Err(Refusal::NoRoom);
        }
        let id = (0..8).find(|id| !instance.computes.contains_key(id)).ok_or(Refusal::NoRoom)?;
        instance.computes.insert(id, slices);
        Ok(id)
    }

    /// Destroys a compute instance that no process uses.
    pub fn destroy_compute(&mut self, instance: u32, compute: u32) -> Result<(), Refusal> {
        match self.instances.get_mut(&instance).ok_or(Refusal::NoSuchThing)? {
            Instance { busy: true, .. } => Err(Refusal::InUse),
            instance => instance.computes.remove(&compute).map(drop).ok_or(Refusal::NoSuchThing),
        }
    }

    /// Destroys a GPU instance that has no compute instance.
    pub fn destroy(&mut self, instance: u32) -> Result<(), Refusal> {
        if !self.instances.get(&instance).ok_or(Refusal::NoSuchThing)?.computes.is_empty() {
            return Err(Refusal::InUse);
        }
        self.instances.remove(&instance);
        Ok(())
    }

    /// Every compute instance, as its GPU instance's ID and its own.
    pub fn devices(&self) -> impl Iterator<Item = (u32, u32)> {
        self.instances
            .iter()
            .flat_map(|(id, instance)| instance.computes.keys().map(|compute| (*id, *compute)))
    }
}

/// As on the card, the same IDs give the same UUID again.
pub fn uuid(gpu_uuid: &str, instance: u32, compute: u32) -> String {
    let half = |salt: u8| {
        let mut hasher = DefaultHasher::new();
        (salt, gpu_uuid, instance, compute).hash(&mut hasher);
        hasher.finish()
    };
    format!("MIG-{}", super::uuid::uuid_of([half(0), half(1)]))
}

/// The capability minor of a GPU instance, or of one of its compute instances.
pub fn capability_minor(gpu_minor: u32, instance: u32, compute: Option<u32>) -> u32 {
    FIRST_MINOR + MINORS_PER_GPU * gpu_minor + MINORS_PER_INSTANCE * instance + compute.map_or(0, |id| id + 1)
}
