//! Takes GPUs from VFIO, resets them, and gives them their drivers and settings back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use model::vfio::{Binding, Function};
use node::vfio::{LockedDevice, RebindError, assumed_functions};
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

/// Fails only if a GPU is still not back on its drivers. A GPU that fails its checks, or can't be checked now, keeps
/// its binding, which withholds that GPU alone until a sweep has checked it.
pub fn all(context: &Context, bindings: BTreeMap<PciAddress, Binding>) -> Result<(), Error> {
    let rebound = Vec::from_iter(
        bindings.iter().map(|(address, binding)| Ok((*address, rebind(context, *address, &binding.claim)?))),
    );
    let since = Instant::now();
    let finish = |rebound: Result<(PciAddress, Option<Binding>), Error>| {
        let (address, Some(binding)) = rebound? else { return Ok(()) };
        let needs_checks =
            binding.gpu.is_some() || context.kernel.pci_driver(address) == Some(PciDriver::Nvidia);
        match needs_checks.then(|| verify(context, address, &binding, since)) {
            None | Some(Ok(Checks::Passed)) => {
                context.store.vfio_bindings.file(address).remove()?;
                context.store.changes.note();
            }
            Some(Ok(Checks::Postponed)) => {}
            Some(Err(cause)) => {
                let message =
                    format!("the GPU at {address} is back from VFIO, but is not published: {cause}");
                context.events.warn("GpuWithheld", &message);
            }
        }
        Ok(())
    };
    rebound.into_iter().map(finish).fold(Ok(()), Result::and)
}

/// Returns the binding, which is then undone. `None` if the claim no longer has the GPU.
fn rebind(context: &Context, address: PciAddress, claim: &str) -> Result<Option<Binding>, Error> {
    let (store, kernel) = (&context.store, &context.kernel);
    let stored = || store.vfio_bindings.get(address, &context.boot_id());
    let open = OpenNodes::of(context, address, stored()?.and_then(|binding| binding.minor()));
    let device = context.rebinder.lock(address).map_err(|error| open.explain(context, error))?;
    let Some(mut binding) = stored()?.filter(|binding| binding.claim == claim) else { return Ok(None) };
    if !binding.is_undone {
        if binding.functions.is_empty() {
            binding.functions = assumed_functions(kernel, address);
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

enum Checks {
    Passed,
    /// The GPU has no driver or is excluded, or the node is in maintenance. It is not published then anyway.
    Postponed,
}

/// Waits for a scan, because the GPU may have got another minor, and no container may start with the old one.
fn verify(
    context: &Context,
    address: PciAddress,
    binding: &Binding,
    since: Instant,
) -> Result<Checks, Fatal> {
    if context.kernel.pci_driver(address).is_none() {
        return Ok(Checks::Postponed);
    }
    let Some(node) = next_scan(context, since)?.filter(|_| context.bus().at(address).is_some()) else {
        return Ok(Checks::Postponed);
    };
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
        None => drop(node.settings(&gpu.uuid).set_persistence(true)),
    }
    Ok(Checks::Passed)
}

/// `None` during maintenance.
fn next_scan(context: &Context, since: Instant) -> Result<Option<Arc<NodeSnapshot>>, String> {
    context.store.changes.note();
    let latest = || match &*context.states.borrow() {
        NodeState::Ready(node) if node.scanned_at >= since => Ok(Some(node.clone())),
        NodeState::Maintenance(_) => Ok(None),
        NodeState::Unavailable(cause) => Err(format!("it can't be checked: {cause}")),
        _ => Err("no scan has shown it yet".into()),
    };
    latest.retry(SCAN_WAIT).sleep(std::thread::sleep).call()
}
