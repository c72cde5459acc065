//! Takes a GPU and its other functions from their drivers, and binds them to VFIO.

use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use model::record::{DeviceKind, HeldVfio, Record};
use model::vfio::{Binding, FormerGpu, Function};
use node::device_plugins::GpuIds;
use node::gpu_processes::{PERSISTENCED, Process, WORKER};
use node::{NodeSnapshot, vfio};
use nvidia::{IommuGroup, PciAddress, PciDetails, PciDriver, Settings};

use super::holders::OpenNodes;
use crate::context::Context;
use crate::error::{Error, Unusable};
use crate::gpu_state;

/// Five seconds, in which `nvidia-persistenced` closes the GPU.
const CLOSING: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(100)).with_max_times(50);

/// Binds the claim's GPUs, and records their device nodes.
pub fn all(context: &Context, record: &mut Record, node: Option<&NodeSnapshot>) -> Result<(), Error> {
    if record.vfio().next().is_none() {
        return Ok(());
    }
    for device in &mut record.devices {
        if let DeviceKind::Vfio(held) = &mut device.kind {
            let (claim, boot_id) = (&record.uid, &record.boot_id);
            Binder { context, node, claim, boot_id, name: &device.name, address: held.address }.run(held)?;
        }
    }
    Ok(context.store.claims.write(record)?)
}

struct Binder<'a> {
    context: &'a Context,
    node: Option<&'a NodeSnapshot>,
    claim: &'a str,
    boot_id: &'a str,
    name: &'a str,
    address: PciAddress,
}

impl Binder<'_> {
    fn run(&self, held: &mut HeldVfio) -> Result<(), Error> {
        let (context, kernel) = (self.context, &self.context.kernel);
        let stored = || context.store.vfio_bindings.get(self.address, self.boot_id);
        let open = OpenNodes::of(context, self.address, stored()?.and_then(|binding| binding.minor()));
        let device = context.rebinder.lock(self.address).map_err(|error| open.explain(context, error))?;
        let details =
            kernel.pci_details(self.address).ok_or(self.not_now("it is no longer on the PCI bus"))?;
        let group = details.usable_group().map_err(|cause| self.not_now(cause))?;
        let binding = match stored()? {
            // A binding without a claim was damaged, and lacks what it takes to close the GPU and to restore it.
            Some(binding) if binding.claim.is_empty() && details.driver == Some(PciDriver::Nvidia) => {
                context.store.vfio_bindings.file(self.address).remove()?;
                context.store.changes.note();
                return Err(self.not_now("no scan has shown it yet"));
            }
            Some(binding) if binding.may_be_of(self.claim) && !binding.is_undone => binding,
            Some(_) => return Err(self.not_now("it is still being given back from an earlier claim")),
            None => self.begin(&details, group)?,
        };
        // The GPU comes first, because it is the function that is likely to be busy.
        for function in &group.functions {
            if matches!(kernel.pci_driver(*function), Some(PciDriver::Vfio(_))) {
                continue;
            }
            let (driver, open) = (
                context.rebinder.vfio_driver(*function)?,
                OpenNodes::of(context, self.address, binding.minor()),
            );
            if let Some(gpu) =
                binding.gpu.as_ref().filter(|_| *function == self.address && details.driver.is_some())
            {
                self.close(gpu, &open)?;
            }
            // The override comes first, so that no other driver takes the function while it has none.
            let moved = device.set_override(*function, &driver).and_then(|()| device.unbind(*function));
            moved
                .and_then(|()| device.bind(*function, &driver))
                .map_err(|error| open.explain(context, error))?;
            context.store.changes.note();
        }
        held.nodes = vfio::container_nodes(kernel, group, held).map_err(|cause| self.not_now(cause))?;
        Ok(())
    }

    /// Stores the binding, unless something has the GPU that won't let go. Until then, nothing has changed.
    fn begin(&self, details: &PciDetails, group: &IommuGroup) -> Result<Binding, Error> {
        let (context, kernel) = (self.context, &self.context.kernel);
        let gpu = self.former_gpu(details)?;
        let function = |address: &PciAddress| {
            let driver_override =
                kernel.driver_override(*address).ok_or(self.not_now("its driver_override can't be read"))?;
            let driver = kernel.pci_driver(*address).map(|driver| driver.name().into());
            Ok(Function { address: *address, driver, driver_override })
        };
        let functions = group.functions.iter().map(function).collect::<Result<_, Error>>()?;
        let binding = Binding {
            claim: self.claim.into(),
            boot_id: self.boot_id.into(),
            functions,
            gpu,
            is_undone: false,
        };
        context.store.vfio_bindings.file(self.address).write(&binding)?;
        context.store.changes.note();
        Ok(binding)
    }

    /// What NVIDIA's driver has of the GPU. `None` if the administrator has set the GPU aside for virtual machines.
    fn former_gpu(&self, details: &PciDetails) -> Result<Option<FormerGpu>, Error> {
        let (context, is_on_vfio) = (self.context, matches!(details.driver, Some(PciDriver::Vfio(_))));
        let listed = self.node.filter(|_| !is_on_vfio).and_then(|node| {
            Some((node, node.inventory.gpus.iter().find(|gpu| gpu.pci_address == Some(self.address))?))
        });
        let Some((node, gpu)) = listed else {
            if !details.driver.as_ref().is_some_and(PciDriver::reserves_for_vms) {
                return Err(self.not_now("neither NVIDIA's driver nor VFIO shows it"));
            }
            let closed = OpenNodes::of(context, self.address, None).require_closed(context, |_| false);
            return closed.map(|()| None).map_err(|cause| self.not_now(cause));
        };
        let store = &context.store;
        // The earlier checks miss a reset and a holder if the claim knows the GPU only by its address.
        if context.is_in_reset(&gpu.uuid, Some(node))? {
            return Err(self.not_now("its GPU is being reset"));
        }
        if let Some(other) = store.claims.records_on(&gpu.uuid)?.iter().find(|other| other.uid != self.claim)
        {
            return Err(self.not_now(format!("claim {} holds its GPU", other.title())));
        }
        let open = OpenNodes::of(context, self.address, Some(gpu.minor));
        let will_close = |process: &Process| [WORKER, PERSISTENCED].contains(&process.name.as_str());
        open.require_closed(context, will_close).map_err(|cause| self.not_now(cause))?;
        let (mut restore, lost) = gpu_state::read(node, gpu, false);
        restore.instances.clear();
        if !lost.is_empty() {
            tracing::warn!(
                "{} does not tell its {}, and will come back with the defaults",
                self.name,
                lost.join(", ")
            );
        }
        Ok(Some(FormerGpu { uuid: gpu.uuid.clone(), minor: gpu.minor, restore }))
    }

    /// Has `nvidia-persistenced` and the plugin's own workers close the GPU.
    fn close(&self, gpu: &FormerGpu, open: &OpenNodes) -> Result<(), Error> {
        let node = self.node.ok_or(self.not_now("NVIDIA's driver has it, and does not answer"))?;
        // No scan shows a GPU that has a binding, so the usual check misses it after an interrupted prepare.
        let ids =
            GpuIds { uuid: &gpu.uuid, minor: gpu.minor, pci_address: Some(self.address), instances: &[] };
        if let Some(conflict) = self.context.find_device_plugins().conflict(ids) {
            return Err(self.not_now(conflict.to_string()));
        }
        let failed = |cause: String| {
            Error::Gpu(format!("cannot take {} from NVIDIA's driver: {cause}", self.name).into())
        };
        let nvml = node.nvml.only_for(vec![self.address]);
        if gpu.restore.persistence {
            let turned_off = Settings::new(&nvml, node.volume.path(), &gpu.uuid).set_persistence(false);
            turned_off.map_err(|cause| failed(format!("persistence mode stays on: {cause}")))?;
        }
        let is_closed = || {
            let checked = nvidia::while_closed(&nvml, &gpu.uuid, self.address, || {
                open.require_closed(self.context, |_| false)
            });
            checked.map_err(|cause| (cause.to_string(), false))?.map_err(|cause| (cause, true))
        };
        is_closed
            .retry(CLOSING)
            .sleep(std::thread::sleep)
            .when(|(_, may_close)| *may_close)
            .call()
            .map_err(|(cause, _)| failed(cause))
    }

    fn not_now(&self, cause: impl Into<String>) -> Error {
        Unusable::NotNow(self.name.into(), cause.into()).into()
    }
}
