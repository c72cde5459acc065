//! The memory limit of a cgroup, which driver 615 has. The limit is stored, and the simulated CUDA allocates nothing.

use std::path::Path;

use crate::abi::{Device, Error, MemoryLimits, Result};
use crate::call::Call;

const UNLIMITED: u64 = u64::MAX;

export! {
    fn nvmlDeviceSetMemoryLimits_v1(call, device: Device, limits: Option<&MemoryLimits>) {
        let limits = limits.filter(|limits| limits.soft <= limits.hard).ok_or(Error::InvalidArgument)?;
        let cgroup = cgroup(&call, device, limits)?;
        call.set(device, |gpu| gpu.memory_limits.extend([(cgroup, limits.hard)]))
    }

    fn nvmlDeviceGetMemoryLimits_v1(call, device: Device, limits: Option<&mut MemoryLimits>) {
        let limits = limits.ok_or(Error::InvalidArgument)?;
        let hard = call.gpu(device)?.memory_limits.get(&cgroup(&call, device, limits)?).copied();
        (limits.soft, limits.hard) = (0, hard.unwrap_or(UNLIMITED));
        Ok(())
    }
}

/// The cgroup's directory, if the driver would accept it for this device.
fn cgroup(call: &Call, device: Device, limits: &MemoryLimits) -> Result<String> {
    let directory = limits.cgroup.get()?;
    match () {
        () if call.node_of(device)?.state.driver_branch() < Some(615) => Err(Error::FunctionNotFound),
        () if device.instance_id().is_ok() => Err(Error::NotSupported),
        // Every cgroup v2 directory but the root has this file.
        () if directory.contains('\n') || !Path::new(directory).join("cgroup.type").exists() => {
            Err(Error::NotFound)
        }
        () => Ok(directory.into()),
    }
}
