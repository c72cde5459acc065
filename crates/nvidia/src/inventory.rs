//! The node's GPUs: first as the PCI bus lists them, then with what NVML reports about each.

use std::collections::BTreeMap;
use std::path::Path;

use crate::describe::{self, LEFT_OUT};
use crate::fabric::{Channels, Fabric};
use crate::kernel::Kernel;
use crate::nvlink;
use crate::nvml::protocol::{GpuFacts, GpuId, Request};
use crate::nvml::{Access, Nvml, Session};
use crate::types::{Gpu, MAX_MINOR, NvmlError, PciAddress, PciGpu};

/// A snapshot of the node's GPUs. Discover again when the node changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// As NVML spells it, such as `550.163.01`.
    pub driver_version: Option<String>,
    /// The newest CUDA that the driver runs: major and minor.
    pub cuda_version: Option<(u32, u32)>,
    /// Every NVIDIA GPU in sysfs, including those that are excluded, lost, or bound to another driver.
    pub bus: Vec<PciGpu>,
    /// The GPUs that NVML could describe, sorted by minor. A GPU that sysfs lacks is still included.
    pub gpus: Vec<Gpu>,
    /// The state of the multi-node NVLink fabric.
    pub fabric: Fabric,
    /// The driver's IMEX channels.
    pub channels: Option<Channels>,
    /// One message for each GPU or partition that is left out, and for each failed query. A later scan may
    /// succeed.
    pub problems: Vec<String>,
    /// The error of each GPU that NVML counts but could not describe, by NVML's index.
    pub silent: BTreeMap<u32, NvmlError>,
    /// How many GPUs NVML counts, including those that are left out.
    pub listed: usize,
    /// How many GPUs on the bus NVML does not count, apart from excluded GPUs and those reserved for virtual
    /// machines.
    pub unlisted: usize,
    /// Whether a GPU that NVML counts, or a partition, is left out.
    pub lacks_devices: bool,
}

impl Inventory {
    /// Lists the GPUs on the PCI bus, then queries the NVML at `library`. A GPU that fails or hangs does not
    /// affect the others.
    ///
    /// The GPUs at the `excluded` addresses are not reported as missing. To keep NVML from opening them, also
    /// restrict `nvml` with [`Nvml::only_for`].
    pub fn discover(
        nvml: &Nvml,
        library: &Path,
        kernel: &Kernel,
        excluded: &[PciAddress],
    ) -> Result<Self, NvmlError> {
        // The first two attempts yield to MIG mode changes, so that a slow GPU does not block a change on
        // another. The third does not, so that frequent changes can't starve discovery.
        let mut attempts = [Access::Yielding, Access::Yielding].into_iter();
        loop {
            let mut inventory = Self { bus: kernel.pci_bus().gpus(), ..Self::default() };
            match inventory.add_from_nvml(nvml, library, kernel, attempts.next().unwrap_or(Access::Reading)) {
                Err(NvmlError::Preempted) => continue,
                outcome => outcome?,
            }
            inventory.report_unlisted(excluded);
            nvml.remember_addresses(&inventory.gpus);
            return Ok(inventory);
        }
    }

    fn add_from_nvml(
        &mut self,
        nvml: &Nvml,
        library: &Path,
        kernel: &Kernel,
        access: Access<'_>,
    ) -> Result<(), NvmlError> {
        let (mut session, system) = Session::start(nvml, library, access)?;
        self.driver_version = system.driver_version;
        self.cuda_version = system.cuda_version.map(|version| (version / 1000, version % 1000 / 10));
        self.channels = Channels::of(kernel);
        self.problems = system.failed_queries;
        self.listed = system.gpu_count as usize;
        let requests =
            (0..system.gpu_count.min(MAX_MINOR + 1)).map(|index| Request::Describe(GpuId::Index(index)));
        for (index, answer) in (0..).zip(session.query_all::<GpuFacts>(requests.collect())) {
            self.silent.extend(answer.as_ref().err().map(|error| (index, error.clone())));
            let added =
                answer.map_err(|error| error.to_string()).and_then(|facts| self.add(index, facts, kernel));
            self.lacks_devices |= added.is_err();
            self.problems.extend(added.err().map(|cause| format!("GPU {index} {LEFT_OUT}: {cause}")));
        }
        self.fabric = Fabric::ask(&mut session, &mut self.gpus);
        // NVLink comes last, because a GPU that hangs on these queries gets no further ones.
        self.problems.extend(nvlink::assign_groups(&mut session, &mut self.gpus));
        self.gpus.sort_by_key(|gpu| gpu.minor);
        if session.was_preempted() { Err(NvmlError::Preempted) } else { Ok(()) }
    }

    /// Reports the GPUs on the bus that NVML should count but does not. The counts decide, because a GPU
    /// that NVML lists but can't query has no known address.
    fn report_unlisted(&mut self, excluded: &[PciAddress]) {
        let is_expected = |gpu: &&PciGpu| !gpu.is_reserved_for_vms() && !excluded.contains(&gpu.address);
        let expected = Vec::from_iter(self.bus.iter().filter(is_expected).map(|gpu| gpu.address));
        self.unlisted = expected.len().saturating_sub(self.listed);
        let is_missing = |address: &&PciAddress| {
            self.unlisted > 0 && self.gpus.iter().all(|gpu| gpu.pci_address != Some(**address))
        };
        let missing = Vec::from_iter(expected.iter().filter(is_missing));
        self.problems.extend(missing.iter().map(|address| {
            format!(
                "the GPU at {address} {LEFT_OUT}: it is on the PCI bus, but the driver does not show it. See \
                 `dmesg` and reboot, or exclude it if it is not meant for this driver"
            )
        }));
    }

    /// Whether this entry of [`problems`](Self::problems) means that a GPU or a partition is left out.
    pub fn costs_a_device(problem: &str) -> bool {
        problem.contains(LEFT_OUT)
    }

    /// Whether this entry of [`problems`](Self::problems) says that this GPU is left out.
    pub fn leaves_out(problem: &str, gpu: &Gpu) -> bool {
        problem.starts_with(&format!("GPU {} {LEFT_OUT}", gpu.index))
    }

    /// Whether this entry of [`problems`](Self::problems) means that a partition is left out.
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
