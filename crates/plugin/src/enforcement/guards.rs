//! Which devices need a claim.

use std::collections::BTreeSet;

use device_cgroup::{Device, Guard, Kind};
use model::devices::Bus;
use nvidia::{Kernel, Majors, PciAddress};

/// Linux reserves this major number for NVIDIA, so it can be guarded even before the driver loads.
const GPU_MAJOR: u32 = 195;
/// `nvidia-modeset` and `nvidiactl`, which every GPU shares.
const CONTROL_MINORS: [u32; 2] = [254, 255];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Guarded {
    majors: Majors,
    /// The GPUs' DRM and VFIO nodes, with their paths below `/dev`. Other vendors' devices have the same major numbers,
    /// so each node is guarded individually.
    nodes: Vec<(Device, String)>,
}

impl Guarded {
    /// Reads only from the kernel, so it needs neither the driver's files nor a responsive GPU.
    pub fn of(kernel: &Kernel, bus: &Bus, passed_through: &[PciAddress]) -> Self {
        let drm = kernel.bound_addresses().into_iter().flat_map(|gpu| kernel.drm_nodes(gpu));
        // A GPU that this driver does not offer for VFIO may be another plugin's to hand out.
        let ours =
            bus.gpus.iter().filter(|gpu| gpu.is_passed_through || bus.offers_vfio && gpu.obstacle.is_none());
        // The bus is empty until the first scan, which waits for the end of any maintenance.
        let addresses = BTreeSet::from_iter(ours.map(|gpu| &gpu.pci.address).chain(passed_through));
        let groups = addresses.into_iter().filter_map(|address| kernel.pci_details(*address)?.group);
        let vfio = groups.flat_map(|group| Vec::from_iter(kernel.vfio_nodes(&group).all().cloned()));
        let nodes = drm.map(|(name, at)| (format!("dri/{name}"), at)).chain(vfio);
        let nodes = nodes.map(|(name, at)| (Device::character(at.major, at.minor), name)).collect();
        Self { majors: kernel.majors(), nodes }
    }

    pub fn guards(&self) -> Vec<Guard> {
        let major =
            |major, except: &[u32]| Guard::Major { kind: Kind::Character, major, except: except.into() };
        let dynamic = self.capabilities().into_iter().chain(self.channels()).map(|number| major(number, &[]));
        let single = self.nodes.iter().map(|(device, _)| Guard::Device(*device));
        std::iter::once(major(self.gpus(), &CONTROL_MINORS)).chain(dynamic).chain(single).collect()
    }

    /// A device's usual path, or its numbers if it is no longer guarded.
    pub fn name_of(&self, device: Device) -> String {
        let Device { major, minor, .. } = device;
        match self.nodes.iter().find(|(own, _)| *own == device) {
            Some((_, name)) => format!("/dev/{name}"),
            None if major == self.gpus() => format!("/dev/nvidia{minor}"),
            None if Some(major) == self.capabilities() => format!("/dev/nvidia-caps/nvidia-cap{minor}"),
            None if Some(major) == self.channels() => {
                format!("/dev/nvidia-caps-imex-channels/channel{minor}")
            }
            None => device.to_string(),
        }
    }

    fn gpus(&self) -> u32 {
        self.majors.gpu().unwrap_or(GPU_MAJOR)
    }

    fn capabilities(&self) -> Option<u32> {
        self.majors.named("nvidia-caps")
    }

    fn channels(&self) -> Option<u32> {
        self.majors.named("nvidia-caps-imex-channels")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drm_nodes_are_guarded_without_the_drivers_files() {
        let root = tempfile::tempdir().unwrap();
        gpu_sim::Node::create(root.path(), &gpu_sim::Hardware::new("l4", 2).unwrap()).unwrap();
        std::fs::remove_dir_all(root.path().join("usr")).unwrap();
        let guarded = Guarded::of(
            &Kernel::new(root.path().join("proc"), root.path().join("sys")),
            &Bus::default(),
            &[],
        );
        let render_node = Device::character(226, 129);
        assert!(guarded.guards().contains(&Guard::Device(render_node)));
        assert_eq!(guarded.name_of(render_node), "/dev/dri/renderD129");
    }
}
