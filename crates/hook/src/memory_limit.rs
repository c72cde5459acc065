//! Has the plugin limit a container's GPU memory. The hook is static and can't load NVML itself.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use device_cgroup::Hierarchy;
use serde::{Deserialize, Serialize};

use crate::arguments::LimitMemory;
use crate::error::Error;
use crate::oci::State;
use crate::report::Reporter;

/// Well below the two minutes that the kubelet gives the runtime.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// A plugin pod that restarts or is replaced listens again within these 30 s. Some pods get no second start.
const CONNECTING: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(250)).with_max_times(120);

/// What the hook sends, as JSON, before it closes its side. The plugin answers with a `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub struct LimitRequest {
    /// The claim's UID. Its record has the limit.
    pub claim: String,
    /// The device's name.
    pub device: String,
    /// The container's own cgroup, relative to the root of the cgroup v2 hierarchy.
    pub cgroup: PathBuf,
}

pub(crate) fn run(limit: LimitMemory, reporter: &mut Reporter) -> Result<(), Error> {
    let state = State::read(io::stdin().lock())?;
    let limited = apply(limit, state.pid()?).map_err(|cause| Error::MemoryLimit(cause.to_string()));
    limited.inspect_err(|_| reporter.add_termination_log(&state.config().unwrap_or_default().mounts))
}

fn apply(
    LimitMemory { socket, claim, device }: LimitMemory,
    pid: u32,
) -> Result<(), Box<dyn std::error::Error>> {
    let hierarchy = Hierarchy::find("/")?;
    let cgroup = hierarchy.cgroup_of(pid)?.ok_or("the container has no cgroup v2")?;
    let request =
        LimitRequest { claim, device, cgroup: cgroup.path().strip_prefix(hierarchy.root().path())?.into() };
    let ask = || -> io::Result<Result<(), String>> {
        let connect = || UnixStream::connect(&socket);
        let (mut plugin, mut answer) =
            (connect.retry(CONNECTING).sleep(std::thread::sleep).call()?, Vec::new());
        plugin.set_read_timeout(Some(ANSWER_LIMIT))?;
        plugin.write_all(&serde_json::to_vec(&request)?)?;
        plugin.shutdown(Shutdown::Write)?;
        plugin.read_to_end(&mut answer)?;
        Ok(serde_json::from_slice(&answer)?)
    };
    Ok(ask().map_err(|cause| {
        format!("the gpu-dra plugin does not answer ({cause}); check its pod on this node")
    })??)
}
