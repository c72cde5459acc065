//! The device nodes that a container gets for a GPU on VFIO.

use model::record::HeldVfio;
use nvidia::{IommuGroup, Kernel};

use crate::device_nodes::DeviceNode;
use crate::specs::edits;

/// As in the Go driver, `PreferIommuFD` gives the legacy nodes on a kernel without iommufd.
pub fn container_nodes(
    kernel: &Kernel,
    group: &IommuGroup,
    held: &HeldVfio,
) -> Result<Vec<cdi::DeviceNode>, String> {
    let (nodes, iommufd) = (kernel.vfio_nodes(group), kernel.iommufd_node());
    let (mut own, api) = if held.prefers_iommufd
        && iommufd.is_some()
        && nodes.devices.len() == group.functions.len()
    {
        (nodes.devices, iommufd)
    } else {
        let missing = || {
            format!("the kernel has no /dev/vfio/{}; set iommu.backendPolicy to PreferIommuFD", group.number)
        };
        (vec![nodes.group.ok_or_else(missing)?], kernel.vfio_container_node())
    };
    if held.has_api_device {
        own.push(api.ok_or("the kernel has no /dev/vfio/vfio for enableAPIDevice")?);
    }
    Ok(own.iter().map(|node| edits::device_node(&DeviceNode::named(node))).collect())
}
