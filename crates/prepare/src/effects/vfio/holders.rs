//! The processes that keep a GPU from being unbound.

use std::io;

use node::DeviceNode;
use node::gpu_processes::{Process, users_of_nodes, users_of_vfio};
use node::vfio::RebindError;
use nvidia::{PciAddress, PciDriver};

use crate::context::Context;
use crate::error::Error;

const MAX_NAMED: usize = 4;

/// The device nodes through which a process can have one GPU open.
pub struct OpenNodes(Vec<DeviceNode>);

impl OpenNodes {
    /// List them before an unbind, which takes them out of sysfs even while it waits.
    pub fn of(Context { kernel, .. }: &Context, address: PciAddress, minor: Option<u32>) -> Self {
        let group = kernel.pci_details(address).and_then(|details| details.group);
        let vfio = group.map(|group| kernel.vfio_nodes(&group)).unwrap_or_default();
        let mut nodes = Vec::from_iter(vfio.all().chain(&kernel.drm_nodes(address)).map(DeviceNode::named));
        // Once the GPU has left NVIDIA's driver, another GPU may get its minor.
        if !matches!(kernel.pci_driver(address), Some(PciDriver::Vfio(_))) {
            let own = |(major, minor)| DeviceNode::new(format!("nvidia{minor}"), major, minor);
            nodes.extend(kernel.majors().gpu().zip(minor).map(own));
        }
        Self(nodes)
    }

    pub fn holders(&self, context: &Context) -> io::Result<Vec<Process>> {
        users_of_nodes(&context.containers, &context.rebinder.host.dev_directory().0, &self.0)
    }

    /// Says why the GPU can't be unbound, unless it has only holders for which `will_close` is true.
    pub fn require_closed(
        &self,
        context: &Context,
        will_close: impl Fn(&Process) -> bool,
    ) -> Result<(), String> {
        let holders = self
            .holders(context)
            .map_err(|cause| format!("cannot tell which processes have it open: {cause}"))?;
        holders
            .iter()
            .find(|process| !will_close(process))
            .map_or(Ok(()), |process| Err(format!("{process} has it open")))
    }

    /// A process can close a group's node and keep its device open.
    fn unknown_users(&self, context: &Context) -> Option<String> {
        let users = users_of_vfio(&context.containers)
            .ok()
            .filter(|_| self.0.iter().any(|node| node.name.starts_with("vfio/")))?;
        users.iter().take(MAX_NAMED).map(Process::to_string).reduce(|all, next| format!("{all}, or {next}"))
    }

    /// Adds the holder to the error of a write that hangs.
    pub fn explain(&self, context: &Context, error: RebindError) -> Error {
        if let RebindError::Failed(_) = error {
            return error.into();
        }
        let holder = match self.holders(context).unwrap_or_default().first() {
            Some(process) => format!("{process} has the GPU open"),
            None if let Some(users) = self.unknown_users(context) => format!("the holder may be {users}"),
            None if context.kernel.has_kernel_mode_setting() => {
                "nvidia-drm may have the GPU open; load that module with modeset=0".into()
            }
            None => "no process has a device node of the GPU open; `dmesg` may name the holder".into(),
        };
        let message = format!("{error}: {holder}. It goes on by itself once the GPU is closed");
        if let RebindError::Stuck(_) = error {
            context.events.warn("UnbindHangs", &message);
        }
        Error::Gpu(message.into())
    }
}
