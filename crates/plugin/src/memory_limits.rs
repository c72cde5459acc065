//! Answers the hook's requests to limit a new container's GPU memory to its claim's share.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Component, Path};
use std::sync::Arc;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use device_cgroup::Hierarchy;
use hook::LimitRequest;
use kubelet_plugin::ClaimRef;
use prepare::Context;
use process::Fatal;
use process::supervisor::spawn_thread;
use tokio::net::UnixListener;
use tokio::runtime::Handle;

const MAX_REQUEST_BYTES: u64 = 16 << 10;
const READ_LIMIT: Duration = Duration::from_secs(5);

/// This also runs with the limits turned off, because claims that were prepared earlier keep theirs.
pub async fn serve(context: &Arc<Context>, host_root: &Path) -> Result<Infallible, Fatal> {
    let path = context.store.limits_socket();
    let _ = std::fs::remove_file(&path);
    // On a full disk, the rest of the plugin must still run. The hook fails its container's start meanwhile.
    let listener = (|| async { UnixListener::bind(&path) })
        .retry(ExponentialBuilder::new().without_max_times())
        .notify(|cause, _| {
            tracing::warn!("no memory limit can be set: cannot listen at {}: {cause}", path.display())
        })
        .await?;
    loop {
        let (hook, context, host_root) =
            (listener.accept().await?.0.into_std()?, context.clone(), host_root.to_owned());
        let runtime = Handle::current();
        spawn_thread("a memory limit", move || {
            let outcome = limit(&hook, &context, &host_root, &runtime).map_err(|cause| cause.to_string());
            (&hook).write_all(serde_json::json!(outcome).to_string().as_bytes())
        })?;
    }
}

fn limit(hook: &UnixStream, context: &Context, host_root: &Path, runtime: &Handle) -> Result<(), Fatal> {
    hook.set_nonblocking(false).and_then(|()| hook.set_read_timeout(Some(READ_LIMIT)))?;
    let LimitRequest { claim, device, cgroup } =
        serde_json::from_reader(std::io::BufReader::new(hook.take(MAX_REQUEST_BYTES)))?;
    // Both become paths.
    ClaimRef::new("any", "any", &claim)?;
    if !cgroup.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(format!("{cgroup:?} is not a cgroup's path").into());
    }
    let record = context.store.claims.read(&claim)?.ok_or("its claim is not prepared")?;
    let limited = record
        .owned()
        .filter(|held| held.name == device)
        .find_map(|held| Some((held, held.hard_limit_mib()?)));
    let (held, mib) = limited.ok_or_else(|| format!("its claim has no limit on {device:?}"))?;
    // Right after the plugin's start, this waits for the first scan.
    let node = runtime.block_on(context.node())?;

    // NVML expects a path below /sys/fs/cgroup. That is the host's hierarchy unless this pod has a cgroup namespace.
    let directory = |root: &Path| {
        Some(Hierarchy::find(root).ok()?.root().join(&cgroup).path().to_owned()).filter(|path| path.is_dir())
    };
    let directory = [Path::new("/"), host_root]
        .into_iter()
        .find_map(directory)
        .ok_or("the plugin can't see its cgroup")?;
    Ok(node.settings(&held.uuid).limit_memory(&directory, mib.get() << 20)?)
}
