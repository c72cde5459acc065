//! Has the plugin limit a container's GPU memory. The hook is static and can't load NVML itself.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use backon::{BlockingRetryable, ConstantBuilder};
use device_cgroup::Hierarchy;
use serde::{Deserialize, Serialize};

use crate::arguments::LimitMemory;
use crate::error::Error;
use crate::oci::State;
use crate::report::Reporter;

/// The time for the connection and the answer together. The CDI spec has the runtime kill the hook after 30 s, and
/// the hook must say why it failed before that.
const LIMIT: Duration = Duration::from_secs(27);
const RETRY_PAUSE: Duration = Duration::from_millis(250);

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
    Ok(ask(&socket, &request, LIMIT).map_err(|cause| {
        format!("the gpu-dra plugin does not answer ({cause}); check its pod on this node")
    })??)
}

/// Waits for a plugin that restarts or is replaced, because some pods get no second start.
fn ask(socket: &Path, request: &LimitRequest, limit: Duration) -> io::Result<Result<(), String>> {
    let start = Instant::now();
    let pauses = ConstantBuilder::new().with_delay(RETRY_PAUSE).without_max_times();
    let connect = || UnixStream::connect(socket);
    let mut plugin =
        connect.retry(pauses).sleep(std::thread::sleep).when(|_| start.elapsed() < limit).call()?;
    // A timeout of zero is an error.
    plugin.set_read_timeout(Some(limit.saturating_sub(start.elapsed()).max(RETRY_PAUSE)))?;
    plugin.write_all(&serde_json::to_vec(request)?)?;
    plugin.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    plugin.read_to_end(&mut answer)?;
    Ok(serde_json::from_slice(&answer)?)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    #[test]
    fn an_absent_or_silent_plugin_fails_the_hook_before_the_runtime_kills_it() {
        assert!(LIMIT + 2 * RETRY_PAUSE < Duration::from_secs(30));
        let directory = tempfile::tempdir().unwrap();
        let _silent = UnixListener::bind(directory.path().join("silent")).unwrap();
        let request = LimitRequest { claim: "a".into(), device: "gpu-0".into(), cgroup: "a".into() };
        for socket in ["absent", "silent"] {
            let start = Instant::now();
            assert!(ask(&directory.path().join(socket), &request, 2 * RETRY_PAUSE).is_err());
            assert!((RETRY_PAUSE..Duration::from_secs(20)).contains(&start.elapsed()), "{socket}");
        }
    }
}
