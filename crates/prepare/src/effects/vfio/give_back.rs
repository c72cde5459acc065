//! Takes GPUs from VFIO, resets them, and gives them their drivers and settings back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use model::vfio::{Binding, Function};
use node::vfio::{LockedDevice, RebindError};
use node::{NodeSnapshot, NodeState};
use nvidia::{PciAddress, PciDriver, verify_reset};
use process::Fatal;

use super::holders::OpenNodes;
use crate::context::Context;
use crate::error::Error;
use crate::gpu_state;

/// A minute, since a scan wakes each GPU that is not in persistence mode.
const SCAN_WAIT: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(25)).with_max_times(2400);

/// One GPU's failure does not keep the others from coming back.
pub fn all(context: &Context, bindings: BTreeMap<PciAddress, Binding>) -> Result<(), Error> {
    let rebound =
        Vec::from_iter(bindings.into_keys().map(|address| Ok((address, rebind(context, address)?))));
    let since = Instant::now();
    let finish = |rebound: Result<(PciAddress, Option<Binding>), Error>| {
        let (address, Some(binding)) = rebound? else { return Ok(()) };
        if binding.gpu.is_some() || context.kernel.pci_driver(address) == Some(PciDriver::Nvidia) {
            verify(context, address, &binding, since).map_err(|cause| {
                Error::Gpu(format!("the GPU at {address} is back from VFIO, but {cause}").into())
            })?;
        }
        context.store.vfio_bindings.file(address).remove()?;
        context.store.changes.note();
        Ok(())
    };
    rebound.into_iter().map(finish).fold(Ok(()), Result::and)
}

/// Returns the binding, which is then undone. `None` if someone else has given the GPU back meanwhile.
fn rebind(context: &Context, address: PciAddress) -> Result<Option<Binding>, Error> {
    let (store, kernel) = (&context.store, &context.kernel);
    let stored = || store.vfio_bindings.get(address, &context.boot_id());
    let open = OpenNodes::of(context, address, stored()?.and_then(|binding| binding.minor()));
    let device = context.rebinder.lock(address).map_err(|error| open.explain(context, error))?;
    let Some(mut binding) = stored()? else { return Ok(None) };
    if !binding.is_undone {
        if binding.functions.is_empty() {
            binding.functions = assumed_functions(context, address);
        }
        if let Some(PciDriver::Vfio(_)) = kernel.pci_driver(address) {
            let in_use = |cause| Error::Gpu(format!("the GPU at {address} stays on VFIO: {cause}").into());
            open.require_closed(context, |_| false).map_err(in_use)?;
        }
        restore_drivers(context, &device, address, &binding.functions)
            .map_err(|error| open.explain(context, error))?;
        binding.is_undone = true;
        store.vfio_bindings.file(address).write(&binding)?;
    }
    store.changes.note();
    Ok(Some(binding))
}

fn restore_drivers(
    context: &Context,
    device: &LockedDevice,
    gpu: PciAddress,
    functions: &[Function],
) -> Result<(), RebindError> {
    let kernel = &context.kernel;
    for function in functions {
        if let Some(PciDriver::Vfio(_)) = kernel.pci_driver(function.address) {
            device.unbind(function.address)?;
        }
    }
    // The unbind has waited for the last user, so the reset can't hit a running virtual machine.
    if kernel.pci_driver(gpu).is_none() && !device.reset(gpu)? {
        let message = format!(
            "the GPU at {gpu} has no reset of its own, so it got only the one that VFIO tries on a close"
        );
        context.events.warn("GpuNotReset", &message);
    }
    for Function { address, driver, driver_override } in functions {
        let is_unbound = kernel.pci_driver(*address).is_none();
        // A driver that was unloaded meanwhile takes the function when it is loaded again.
        if let Some(driver) =
            driver.as_deref().and_then(|name| kernel.registered_pci_driver(name)).filter(|_| is_unbound)
        {
            device.set_override(*address, &driver)?;
            device.bind(*address, &driver)?;
        }
        device.set_override(*address, driver_override)?;
        if is_unbound && driver.is_none() {
            device.probe(*address)?;
        }
    }
    Ok(())
}

/// The GPU goes to NVIDIA's driver if the node has that, and the kernel chooses for the other functions.
fn assumed_functions(Context { kernel, .. }: &Context, gpu: PciAddress) -> Vec<Function> {
    let group = kernel.pci_details(gpu).and_then(|details| details.group);
    let function = |address| {
        let driver = match kernel.registered_pci_driver("nvidia") {
            Some(nvidia) => (address == gpu).then_some(nvidia),
            None => kernel
                .pci_driver(address)
                .map(|driver| driver.name().into())
                .or(kernel.registered_pci_driver("vfio-pci")),
        };
        Function { address, driver, driver_override: String::new() }
    };
    group.map_or(vec![gpu], |group| group.functions).into_iter().map(function).collect()
}

/// Waits for a scan, because the GPU may have got another minor, and no container may start with the old one.
fn verify(context: &Context, address: PciAddress, binding: &Binding, since: Instant) -> Result<(), Fatal> {
    // Without its driver or while it is excluded, the GPU is not published, and it is checked when it returns.
    let is_excluded = || context.bus().at(address).is_none() && context.kernel.pci_details(address).is_some();
    if context.kernel.pci_driver(address).is_none() || is_excluded() {
        return Ok(());
    }
    let node = next_scan(context, since)?;
    let Some(gpu) = node.inventory.gpus.iter().find(|gpu| gpu.pci_address == Some(address)) else {
        return Err(format!("NVML does not show it: {}", node.inventory.problems.join("; ")).into());
    };
    if binding.gpu.as_ref().is_some_and(|former| former.uuid != gpu.uuid) {
        return Err("another GPU answers at its address".into());
    }
    verify_reset(&node.nvml, &node.library(), gpu)?;
    match &binding.gpu {
        Some(former) if former.restore.driver_load == node.driver_load => {
            gpu_state::apply(&node, gpu, &former.restore)?
        }
        Some(_) => {}
        // The Go driver does the same. Some cards have no persistence mode.
        None => drop(gpu_state::settings(&node, gpu).set_persistence(true)),
    }
    Ok(())
}

fn next_scan(context: &Context, since: Instant) -> Result<Arc<NodeSnapshot>, String> {
    context.store.changes.note();
    let latest = || match &*context.states.borrow() {
        NodeState::Ready(node) if node.scanned_at >= since => Ok(node.clone()),
        NodeState::Unavailable(cause) | NodeState::Maintenance(cause) => {
            Err(format!("it can't be checked: {cause}"))
        }
        _ => Err("no scan has shown it yet".into()),
    };
    latest.retry(SCAN_WAIT).sleep(std::thread::sleep).call()
}
