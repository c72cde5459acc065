//! One look at the node's GPUs.

use std::collections::BTreeMap;
use std::path::Path;

use crate::describe::{self, LEFT_OUT};
use crate::fabric::{Channels, Fabric};
use crate::kernel::Kernel;
use crate::nvlink;
use crate::nvml::protocol::{GpuFacts, Request, Which};
use crate::nvml::{Access, Nvml, Session};
use crate::types::{Gpu, MAX_MINOR, NvmlError, PciAddress};

/// The GPUs at one moment. It never changes: when the node does, take another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// As NVML spells it, such as `550.163.01`.
    pub driver_version: Option<String>,
    /// The newest CUDA that the driver runs: major and minor.
    pub cuda_version: Option<(u32, u32)>,
    /// The GPUs that answered, by minor.
    pub gpus: Vec<Gpu>,
    /// Their multi-node NVLink fabric.
    pub fabric: Fabric,
    /// The driver's IMEX channels.
    pub channels: Option<Channels>,
    /// What went wrong with the others, and with single queries. Another look may do better.
    pub problems: Vec<String>,
    /// Why each GPU that did not answer is left out, by NVML's index.
    pub silent: BTreeMap<u32, NvmlError>,
    /// How many GPUs NVML has counted, with those that are left out.
    pub listed: usize,
    /// How many more the PCI bus has.
    pub unlisted: usize,
    /// Whether a problem cost a GPU or a partition, and not only a detail.
    pub lacks_devices: bool,
}

impl Inventory {
    /// Asks the NVML at `library`. One GPU's failure or hang costs only that GPU.
    pub fn discover(nvml: &Nvml, library: &Path, kernel: &Kernel) -> Result<Self, NvmlError> {
        // A slow GPU must not keep a mode change on another waiting, nor steady mode changes hide the node.
        let mut attempts = [Access::Yielding, Access::Yielding].into_iter();
        loop {
            match Self::discover_once(nvml, library, kernel, attempts.next().unwrap_or(Access::Reading)) {
                Err(NvmlError::MadeWay) => {}
                found => return found.inspect(|inventory| nvml.note_addresses(&inventory.gpus)),
            }
        }
    }

    fn discover_once(
        nvml: &Nvml,
        library: &Path,
        kernel: &Kernel,
        access: Access<'_>,
    ) -> Result<Self, NvmlError> {
        let (mut session, system) = Session::start(nvml, library, access)?;
        let mut inventory = Self {
            driver_version: system.driver_version,
            cuda_version: system.cuda_version.map(|version| (version / 1000, version % 1000 / 10)),
            gpus: Vec::new(),
            fabric: Fabric::Absent,
            channels: Channels::of(kernel),
            problems: system.failed_queries,
            silent: BTreeMap::new(),
            listed: system.gpu_count as usize,
            unlisted: 0,
            lacks_devices: false,
        };
        let requests =
            (0..system.gpu_count.min(MAX_MINOR + 1)).map(|index| Request::Describe(Which::Index(index)));
        for (index, answer) in (0..).zip(session.query_all::<GpuFacts>(requests.collect())) {
            inventory.silent.extend(answer.as_ref().err().map(|error| (index, error.clone())));
            let added = answer
                .map_err(|error| error.to_string())
                .and_then(|facts| inventory.add(index, facts, kernel));
            inventory.lacks_devices |= added.is_err();
            inventory.problems.extend(added.err().map(|cause| format!("GPU {index} {LEFT_OUT}: {cause}")));
        }
        inventory.fabric = Fabric::ask(&mut session, &mut inventory.gpus);
        // Last, since a GPU that hangs here is asked nothing more.
        inventory.problems.extend(nvlink::assign_groups(&mut session, &mut inventory.gpus));
        inventory.gpus.sort_by_key(|gpu| gpu.minor);
        if session.has_made_way() { Err(NvmlError::MadeWay) } else { Ok(inventory) }
    }

    /// Reports the GPUs that NVML does not even count. `bus` has those that it should.
    pub fn compare_with(&mut self, bus: &[PciAddress]) {
        self.unlisted = bus.len().saturating_sub(self.listed);
        let is_missing = |address: &&PciAddress| {
            self.unlisted > 0 && self.gpus.iter().all(|gpu| gpu.pci_address != Some(**address))
        };
        let missing = Vec::from_iter(bus.iter().filter(is_missing));
        self.problems.extend(missing.iter().map(|address| {
            format!(
                "the GPU at {address} {LEFT_OUT}: it is on the PCI bus, but the driver does not show it. See \
                 `dmesg` and reboot, or exclude it if it is not meant for this driver"
            )
        }));
    }

    /// Whether one of the [`problems`](Self::problems) has cost a GPU or a partition.
    pub fn costs_a_device(problem: &str) -> bool {
        problem.contains(LEFT_OUT)
    }

    /// Whether it has cost a partition.
    pub fn costs_a_partition(problem: &str) -> bool {
        Self::costs_a_device(problem) && problem.starts_with("partition ")
    }

    /// The GPU with this UUID.
    pub fn gpu(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.uuid == uuid)
    }

    fn add(&mut self, index: u32, facts: GpuFacts, kernel: &Kernel) -> Result<(), String> {
        if facts.name.as_deref().is_some_and(|name| name.trim_start_matches("NVIDIA ") == "DGX Display") {
            return Ok(());
        }
        self.problems.extend(facts.failed_queries.iter().map(|failure| format!("GPU {index}: {failure}")));
        let (gpu, problems) = describe::gpu(index, facts, kernel)?;
        let Gpu { uuid, minor, .. } = &gpu;
        if self.gpus.iter().any(|other| other.uuid == *uuid || other.minor == *minor) {
            return Err(format!("another GPU has its UUID {uuid} or its minor {minor}"));
        }
        self.lacks_devices |= !problems.is_empty();
        self.problems.extend(problems);
        self.gpus.push(gpu);
        Ok(())
    }
}
