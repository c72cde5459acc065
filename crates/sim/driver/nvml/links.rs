//! NVLink within the node.

use std::sync::Arc;

use crate::abi::{Device, Error, Out, PciInfo, Result};
use crate::call::Call;
use crate::device::pci_info;
use crate::model::sharing::Nvlink;
use crate::model::state::State;

const LINKS: u32 = 4;
const TO_GPU: u32 = 0;
const TO_SWITCH: u32 = 2;
const OVER_NVLINK: u32 = 2;
const P2P_OK: u32 = 0;
const P2P_NOT_SUPPORTED: u32 = 5;

export! {
    fn nvmlDeviceGetNvLinkState(call, device: Device, link: u32, active: Out<u32>) {
        let state = wired(&call, device, link)?;
        let has_other_end = state.nvlink == Nvlink::All || device.index() ^ 1 < state.gpus.len();
        active.set((has_other_end && !state.gpus[device.index()].mig.enabled).into())
    }

    fn nvmlDeviceGetNvLinkRemoteDeviceType(call, device: Device, link: u32, kind: Out<u32>) {
        kind.set(if wired(&call, device, link)?.nvlink == Nvlink::All { TO_SWITCH } else { TO_GPU })
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(call, device: Device, link: u32, info: Out<PciInfo>) {
        let state = wired(&call, device, link)?;
        let peer = state.gpus.get(device.index() ^ 1).filter(|_| state.nvlink == Nvlink::Pairs);
        info.set(pci_info(peer.ok_or(Error::NotSupported)?))
    }

    fn nvmlDeviceGetP2PStatus(call, device: Device, peer: Device, capability: u32, status: Out<u32>) {
        let (state, other) = (call.node_of(device)?.state, call.gpu(peer)?);
        let is_linked = match state.nvlink {
            Nvlink::None => false,
            Nvlink::Pairs => device.index() ^ 1 == peer.index(),
            Nvlink::All => true,
        };
        let are_whole = !state.gpus[device.index()].mig.enabled && !other.mig.enabled;
        status.set(if are_whole && (is_linked || capability != OVER_NVLINK) { P2P_OK } else { P2P_NOT_SUPPORTED })
    }
}

/// The node, if the GPU has this link.
fn wired(call: &Call, device: Device, link: u32) -> Result<Arc<State>> {
    match call.node_of(device)?.state {
        state if state.nvlink == Nvlink::None => Err(Error::NotSupported),
        _ if link >= LINKS => Err(Error::InvalidArgument),
        state => Ok(state),
    }
}
