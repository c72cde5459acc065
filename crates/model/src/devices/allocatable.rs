//! One allocatable device: a whole GPU or a MIG partition. Device names match the Go driver's.

use nvidia::{Gpu, MigProfile, Partition, Placement};

use super::DeviceLocation;

#[derive(Clone, Copy)]
pub struct Allocatable<'a> {
    pub gpu: &'a Gpu,
    pub kind: Kind<'a>,
}

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Whole,
    Existing(&'a Partition),
    /// A partition that is created when a claim is prepared.
    OnDemand(&'a MigProfile, Placement),
}

pub fn gpu_name(gpu: &Gpu) -> String {
    format!("gpu-{}", gpu.minor)
}

/// Whether `device` is the name of this GPU or of one of its partitions.
pub fn is_on(device: &str, gpu: &Gpu) -> bool {
    device.strip_prefix(&gpu_name(gpu)).is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}

impl Allocatable<'_> {
    /// The published name, such as `gpu-0`, or `gpu-0-mig-1g5gb-19-3` for profile 19 at slice 3.
    pub fn name(&self) -> String {
        gpu_name(self.gpu) + &self.suffix()
    }

    /// The part of the name that follows the GPU's name. A partition keeps its suffix when it is recreated.
    pub fn suffix(&self) -> String {
        let Some((profile, placement)) = self.shape() else { return String::new() };
        let name = self.profile_name().unwrap_or_default().replace('.', "").to_lowercase();
        let slug = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let compute = self.shared_compute().map(|id| format!("-ci{id}")).unwrap_or_default();
        format!("-mig-{}-{}-{}{compute}", slug.trim_matches('-'), profile.id, placement.start)
    }

    /// The MIG profile, such as `3g.20gb`, or `1c.3g.20gb` for a compute instance with a third of that GPU instance.
    pub fn profile_name(&self) -> Option<String> {
        match self.kind {
            Kind::Existing(part) if part.is_shared() => {
                Some(format!("{}c.{}", part.compute.slices, part.profile.name))
            }
            _ => self.shape().map(|(profile, _)| profile.name.clone()),
        }
    }

    /// The device's UUID. An on-demand partition has none, because it does not exist yet.
    pub fn uuid(&self) -> Option<&str> {
        match self.kind {
            Kind::Whole => Some(&self.gpu.uuid),
            Kind::Existing(partition) => Some(&partition.compute.uuid),
            Kind::OnDemand(..) => None,
        }
    }

    pub fn location(&self) -> DeviceLocation {
        DeviceLocation { gpu: self.gpu.uuid.clone(), placement: self.shape().map(|(_, placement)| placement) }
    }

    pub fn shape(&self) -> Option<(&MigProfile, Placement)> {
        match self.kind {
            Kind::Whole => None,
            Kind::Existing(partition) => Some((&partition.profile, partition.placement)),
            Kind::OnDemand(profile, placement) => Some((profile, placement)),
        }
    }

    /// The ID of the partition's compute instance, if it uses only part of its GPU instance.
    pub fn shared_compute(&self) -> Option<u32> {
        match self.kind {
            Kind::Existing(partition) if partition.is_shared() => Some(partition.compute.id),
            _ => None,
        }
    }
}
