//! The NVML calls for a GPU's links.

use nvml_wrapper::Device;
use nvml_wrapper_sys::bindings::NVML_NVLINK_MAX_LINKS;

use super::errors::if_supported;
use super::raw;
use crate::nvml::protocol::LinkFacts;

/// Where the GPU's links lead. The devices at the far ends are not opened.
pub(super) fn links(gpu: &Device<'_>) -> Result<LinkFacts, String> {
    let mut facts = LinkFacts::default();
    for number in 0..NVML_NVLINK_MAX_LINKS {
        let link = gpu.link_wrapper_for(number);
        if if_supported("nvmlDeviceGetNvLinkState", link.is_active())? != Some(true) {
            continue;
        }
        facts.any_active = true;
        // The remaining queries only choose the group's name, so their failures are ignored.
        if raw::leads_to_switch(gpu, number).unwrap_or(false) {
            return Ok(LinkFacts { switched: true, ..facts });
        }
        facts.neighbours.extend(link.remote_pci_info().map(|info| info.bus_id));
    }
    Ok(facts)
}

pub(super) fn are_linked(gpu: &Device<'_>, peer: &Device<'_>) -> Result<bool, String> {
    Ok(if_supported("nvmlDeviceGetP2PStatus", raw::reaches_over_nvlink(gpu, peer))?.unwrap_or(false))
}
