//! The NVLink fabric.

use crate::abi::{Device, Error, Out, Result, versioned};
use crate::call::Call;
use crate::model::fabric::Phase;

const IN_PROGRESS: u32 = 2;
const COMPLETED: u32 = 3;

#[repr(C)]
struct FabricInfo {
    cluster: [u8; 16],
    status: u32,
    clique: u32,
    /// One byte and padding in `nvml.h`, but NVIDIA's Python client reads all four.
    state: u32,
}

#[repr(C)]
struct FabricInfoV2 {
    version: u32,
    info: FabricInfo,
    health: u32,
}

export! {
    fn nvmlDeviceGetGpuFabricInfo(call, device: Device, info: Out<FabricInfo>) { info.set(fabric(&call, device)?) }

    fn nvmlDeviceGetGpuFabricInfoV(call, device: Device, answer: Option<&mut FabricInfoV2>) {
        let answer = versioned(answer, 2, |answer| answer.version)?;
        (answer.info, answer.health) = (fabric(&call, device)?, 0);
        Ok(())
    }
}

fn fabric(call: &Call, device: Device) -> Result<FabricInfo> {
    let state = call.node_of(device)?.state;
    let (cluster, clique) = (state.fabric.cluster.to_be_bytes(), state.fabric.clique);
    Ok(match state.fabric_phase(device.index()) {
        Phase::Absent => return Err(Error::NotSupported),
        Phase::Starting => FabricInfo { cluster: [0; 16], status: 0, clique: 0, state: IN_PROGRESS },
        Phase::Broken => FabricInfo { cluster, status: Error::Timeout as u32, clique, state: COMPLETED },
        Phase::Ready => FabricInfo { cluster, status: 0, clique, state: COMPLETED },
    })
}
