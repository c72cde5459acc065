//! Running `nvidia-smi`, which is an NVML client like any worker, and can hang like one.

use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use super::client::Nvml;
use super::lock::{Access, NvmlGuard};
use super::protocol::GpuId;
use crate::types::NvmlError;

const MAX_OUTPUT_BYTES: u64 = 16 << 10;

/// `nvidia-smi`'s exit code for an operation that the GPU does not support.
const NOT_AVAILABLE: i32 = 3;

/// What one run printed to both streams, since `nvidia-smi` prints most errors to standard output.
pub(crate) enum Outcome {
    Done(String),
    NotSupported(String),
    Failed(String),
}

/// Runs a library volume's `nvidia-smi` while holding the lock of the GPU with this UUID.
pub(crate) fn run(nvml: &Nvml, volume: &Path, gpu: &str, arguments: &[&str]) -> Result<Outcome, NvmlError> {
    if nvml.is_stuck_on(&GpuId::Uuid(gpu.into())) {
        return Err(NvmlError::Hung(nvml.deadlines.slow));
    }
    // `nvidia-smi` opens every GPU, even when asked about one.
    let guard = nvml.for_all_gpus().lock(Access::Changing(gpu))?;
    run_locked(nvml, guard, volume, gpu, arguments, nvml.deadlines.slow)
}

/// Runs `nvidia-smi` with locks that the caller has taken, and kills it after `limit`.
pub(crate) fn run_locked(
    nvml: &Nvml,
    mut guard: NvmlGuard,
    volume: &Path,
    gpu: &str,
    arguments: &[&str],
    limit: Duration,
) -> Result<Outcome, NvmlError> {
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
    nvml.kill(child, vec![GpuId::Uuid(gpu.into())], Vec::new());
    let (status, text) = outcome.map_err(failed)?.ok_or(NvmlError::Hung(limit))?;
    let complaint = format!("nvidia-smi {} ({status}): {}", arguments.join(" "), one_line(&text));
    Ok(if status.code() == Some(NOT_AVAILABLE) || text.to_lowercase().contains("not supported") {
        Outcome::NotSupported(complaint)
    } else if !status.success() || text.contains("Failed to") {
        Outcome::Failed(complaint)
    } else {
        Outcome::Done(text)
    })
}

pub(crate) fn one_line(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// `None` if the child is still running at the deadline.
fn collect(
    child: &mut Child,
    output: &UnixStream,
    deadline: Instant,
) -> io::Result<Option<(ExitStatus, String)>> {
    output.set_nonblocking(true)?;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait()? {
            let mut bytes = Vec::new();
            return match output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes) {
                Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
                _ => Ok(Some((status, String::from_utf8_lossy(&bytes).into()))),
            };
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(None)
}
