//! Running `nvidia-smi`, which is an NVML client like any worker, and can hang like one.

use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::client::Nvml;
use super::lock::Access;
use super::protocol::GpuId;
use crate::types::NvmlError;

const MAX_OUTPUT_BYTES: u64 = 16 << 10;

/// The exit status and output of one run.
pub(crate) struct Output {
    pub(crate) status: ExitStatus,
    /// Both streams, since `nvidia-smi` prints most errors to standard output.
    pub(crate) text: String,
}

/// Runs a library volume's `nvidia-smi` while holding the lock of the GPU with this UUID.
pub(crate) fn run(nvml: &Nvml, volume: &Path, gpu: &str, arguments: &[&str]) -> Result<Output, NvmlError> {
    let (gpu_id, limit) = (GpuId::Uuid(gpu.into()), nvml.deadlines.slow);
    if nvml.is_stuck_on(&gpu_id) {
        return Err(NvmlError::Hung(limit));
    }
    // `nvidia-smi` opens every GPU, even when asked about one.
    let mut guard = nvml.for_all_gpus().lock(Access::Changing(gpu))?;
    let program = volume.join("bin/nvidia-smi");
    let failed = |cause| NvmlError::Worker(format!("cannot run {}: {cause}", program.display()));
    let (output, theirs) = UnixStream::pair().map_err(failed)?;
    let mut child = Command::new(&program)
        .args(arguments)
        .env("LD_LIBRARY_PATH", volume.join("lib64"))
        .stdin(guard.gpu.take().map_or(Stdio::null(), Stdio::from))
        .stdout(OwnedFd::from(theirs.try_clone().map_err(failed)?))
        .stderr(OwnedFd::from(theirs))
        .spawn()
        .map_err(failed)?;
    let outcome = collect(&mut child, &output, Instant::now() + limit);
    nvml.kill(child, vec![gpu_id], Vec::new());
    outcome.map_err(failed)?.ok_or(NvmlError::Hung(limit))
}

/// `None` if the child is still running at the deadline.
fn collect(child: &mut Child, output: &UnixStream, deadline: Instant) -> io::Result<Option<Output>> {
    output.set_nonblocking(true)?;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            let mut bytes = Vec::new();
            return match output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
                _ => Ok(Some(Output { status, text: String::from_utf8_lossy(&bytes).into() })),
            };
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(None)
}
