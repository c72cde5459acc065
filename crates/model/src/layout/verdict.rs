//! Compares a GPU with its declared MIG layout.

use std::collections::BTreeMap;

use nvidia::{Gpu, GpuInstance, Mig, MigError, MigProfile, Placement};

use crate::devices::{Allocatable, Kind, gpu_name};

/// The layout that is declared for one GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Declared {
    Whole,
    /// As many partitions of this profile as fit.
    Filled(String),
    /// One partition for each listed profile, so a name may repeat.
    Listed(Vec<String>),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Undeclared,
    Matches,
    /// The plugin can't give the GPU its declared layout. The string says why.
    Impossible(String),
    Differs(String, Target),
}

/// The layout that a GPU should be changed to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Whole,
    /// The list is empty for a card that reports its profiles only once it is in MIG mode.
    Partitions(Vec<(MigProfile, Placement)>),
}

impl Target {
    /// The names of the devices that the GPU will have.
    pub fn device_names(&self, gpu: &Gpu) -> Vec<String> {
        match self {
            Self::Whole => vec![gpu_name(gpu)],
            Self::Partitions(all) => {
                all.iter().map(|(p, at)| Allocatable { gpu, kind: Kind::OnDemand(p, *at) }.name()).collect()
            }
        }
    }

    /// Rearranges the same partitions, where possible, so that the named `devices` are among them.
    pub fn around(&self, gpu: &Gpu, devices: &[&str]) -> Self {
        let Self::Partitions(all) = self else { return self.clone() };
        let (mut profiles, mut pinned) =
            (Vec::from_iter(all.iter().map(|(profile, _)| profile)), Vec::<Placement>::new());
        for next in 0..profiles.len() {
            let profile = profiles[next];
            let is_wanted = |at: &&Placement| {
                let name = Allocatable { gpu, kind: Kind::OnDemand(profile, **at) }.name();
                devices.contains(&name.as_str()) && pinned.iter().all(|other| !other.overlaps(**at))
            };
            if let Some(placement) = profile.placements.iter().find(is_wanted) {
                profiles.swap(pinned.len(), next);
                pinned.push(*placement);
            }
        }
        gpu.mig.arrange(&profiles, &pinned).map_or(self.clone(), Self::of)
    }

    fn of(arranged: Vec<(&MigProfile, Placement)>) -> Self {
        Self::Partitions(arranged.into_iter().map(|(profile, at)| (profile.clone(), at)).collect())
    }

    /// Whether an existing GPU instance is part of the target, and so can stay.
    pub fn keeps(&self, mig: &Mig, instance: &GpuInstance) -> bool {
        let is_it = |(profile, at): &(MigProfile, Placement)| {
            (profile.id, *at) == (instance.profile_id, instance.placement)
        };
        mig.is_undivided(instance) && matches!(self, Self::Partitions(all) if all.iter().any(is_it))
    }
}

const VGPU: &str = "it is a vGPU, whose partitions only the hypervisor can change";

pub(super) fn compare(declared: &Declared, gpu: &Gpu) -> Verdict {
    let (name, mig) = (gpu_name(gpu), &gpu.mig);
    let impossible =
        |reason: &str| Verdict::Impossible(format!("{name} can't have its declared MIG layout: {reason}"));
    let target = match target(declared, mig) {
        Ok(target) => target,
        Err(reason) => return impossible(&reason),
    };
    let expected = match &target {
        Target::Whole => "a whole GPU".into(),
        Target::Partitions(all) if all.is_empty() => "MIG mode".into(),
        Target::Partitions(all) => tally(all.iter().map(|(profile, _)| profile.name.clone())),
    };
    let found = if mig.enabled {
        tally(mig.instances.iter().map(|instance| describe(mig, instance)))
    } else {
        "a whole GPU".into()
    };
    if expected == found {
        return Verdict::Matches;
    }
    if mig.is_vgpu {
        return impossible(VGPU);
    }
    Verdict::Differs(
        format!("{name} differs from its declared MIG layout: expected {expected}, found {found}"),
        target,
    )
}

fn target(declared: &Declared, mig: &Mig) -> Result<Target, String> {
    let wants_mig = *declared != Declared::Whole;
    if wants_mig && !mig.supported {
        return Err("it has no MIG".into());
    }
    if wants_mig != mig.enabled && mig.is_vgpu {
        return Err(VGPU.into());
    }
    if wants_mig != mig.enabled && !mig.switchable {
        let state = if mig.pending == wants_mig {
            "the new MIG mode is pending; reset the GPU or reboot"
        } else {
            &MigError::NeedsReset.to_string()
        };
        return Err(state.into());
    }
    let profile = |name: &String| {
        let valid =
            || mig.profiles.iter().map(|profile| profile.name.as_str()).collect::<Vec<_>>().join(", ");
        mig.profiles
            .iter()
            .find(|profile| profile.name == *name)
            .ok_or_else(|| format!("it has no size {name}, only {}", valid()))
    };
    let arranged = match declared {
        Declared::Whole => return Ok(Target::Whole),
        _ if mig.profiles.is_empty() && !mig.enabled => Some(Vec::new()),
        Declared::Listed(names) => {
            mig.arrange(&names.iter().map(profile).collect::<Result<Vec<_>, _>>()?, &[])
        }
        Declared::Filled(name) => {
            let profile = profile(name)?;
            (1..=profile.placements.len()).rev().find_map(|count| mig.arrange(&vec![profile; count], &[]))
        }
    };
    arranged.map(Target::of).ok_or("those partitions don't fit on it together".into())
}

fn describe(mig: &Mig, instance: &GpuInstance) -> String {
    let name = mig.profile(instance.profile_id).map_or("unknown", |profile| &profile.name);
    if mig.is_undivided(instance) {
        name.into()
    } else {
        format!("{name} with {} compute instances", instance.computes.len())
    }
}

/// Counts the names, as in `2 x 1g.5gb, 1 x 3g.20gb`.
fn tally(names: impl Iterator<Item = String>) -> String {
    let mut counts = BTreeMap::<_, usize>::new();
    names.for_each(|name| *counts.entry(name).or_default() += 1);
    let parts = counts.iter().map(|(name, count)| format!("{count} x {name}"));
    parts.reduce(|list, part| format!("{list}, {part}")).unwrap_or("no partitions".into())
}
