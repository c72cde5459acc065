//! The child process, which has NVML loaded. Every NVML call is in a module below this one.

mod compute_mode;
mod errors;
mod links;
mod memory_limit;
mod mig;
mod power;
mod probe;
mod queries;
mod raw;
mod raw_mig;
mod usage;
mod xids;

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, TrySendError};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use serde::Serialize;
use serde_json::Value;

use self::queries::Library;
use self::xids::Listener;
use super::protocol::{GpuId, Numbered, Request};

static LIBRARY: OnceLock<Library> = OnceLock::new();
static LISTENER: OnceLock<Result<Arc<Listener>, String>> = OnceLock::new();

/// Answers an [`Nvml`](crate::Nvml) on the socket that is standard input, until that closes.
///
/// No request waits for another, so one stuck GPU delays no other. The caller should exit as soon
/// as this returns: threads may still be stuck, and the kernel releases what NVML holds.
pub fn serve_worker() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let answers = Arc::new(Mutex::new(socket.try_clone()?));
    // One idle thread is kept for the next request, so that routine health probes start no threads.
    let (to_the_idle, idle) = mpsc::sync_channel(0);
    let idle = Arc::new(Mutex::new(idle));
    for line in BufReader::new(socket).lines() {
        let Err(TrySendError::Full(first)) = to_the_idle.try_send(serde_json::from_str(&line?)?) else {
            continue;
        };
        let (answers, idle) = (answers.clone(), idle.clone());
        let later = std::iter::from_fn(move || idle.try_lock().ok()?.recv().ok());
        let reply = move |Numbered { id, body }| -> io::Result<()> {
            let line = serde_json::to_string(&Numbered { id, body: answer(body) })? + "\n";
            answers.lock().unwrap_or_else(PoisonError::into_inner).write_all(line.as_bytes())
        };
        std::thread::Builder::new().spawn(move || std::iter::once(first).chain(later).try_for_each(reply))?;
    }
    Ok(())
}

fn answer(request: Request) -> Result<Value, String> {
    fn encode(facts: impl Serialize) -> Result<Value, String> {
        serde_json::to_value(facts).map_err(|error| error.to_string())
    }
    let library = || LIBRARY.get().ok_or("NVML is not started");
    let device = |gpu_id| library()?.device(gpu_id);
    match request {
        Request::Start { library, only } => {
            let library = Library::start(&library, only)?;
            encode(LIBRARY.get_or_init(|| library).system()?)
        }
        Request::Batch(requests) => encode(Vec::from_iter(requests.into_iter().map(answer))),
        Request::Probe { index } => probe::probe(&device(GpuId::Index(index))?, index).and_then(encode),
        Request::Subscribe { index } => {
            let listener = LISTENER.get_or_init(|| Listener::start(&library()?.nvml)).as_ref()?;
            listener.subscribe(&device(GpuId::Index(index))?, index).and_then(encode)
        }
        Request::Xids { wait } => match LISTENER.get() {
            Some(Ok(listener)) => encode(listener.take(wait)?),
            _ => {
                std::thread::sleep(wait);
                Ok(Value::Array(Vec::new()))
            }
        },
        Request::Locate { index, instance_id } => {
            encode(mig::locate(&device(GpuId::Index(index))?, instance_id)?)
        }
        Request::Describe(gpu_id) => encode(queries::gpu(&device(gpu_id)?)?),
        Request::Fabric { index } => encode(queries::fabric(&device(GpuId::Index(index))?)?),
        Request::MigMode { index } => encode(mig::mode(&device(GpuId::Index(index))?, None)?),
        Request::Links { index } => encode(links::links(&device(GpuId::Index(index))?)?),
        Request::AreLinked { index, peer } => {
            encode(links::are_linked(&device(GpuId::Index(index))?, &device(GpuId::Index(peer))?)?)
        }
        Request::Usage { index } => encode(usage::usage(&device(GpuId::Index(index))?)?),
        Request::ComputeMode { gpu, set } => {
            encode(compute_mode::compute_mode(&mut device(GpuId::Uuid(gpu))?, set)?)
        }
        Request::Persistence { gpu, set } => encode(power::persistence(&mut device(GpuId::Uuid(gpu))?, set)?),
        Request::PowerRanges { gpu } => encode(power::ranges(&device(GpuId::Uuid(gpu))?)?),
        // JSON can't tell `Some(())` from `None`.
        Request::ChangePower { gpu, change } => {
            encode(power::change(&mut device(GpuId::Uuid(gpu))?, change)?.map(|()| true))
        }
        Request::LimitMemory { gpu, cgroup, bytes } => {
            encode(memory_limit::set(&device(GpuId::Uuid(gpu))?, &cgroup, bytes)?)
        }
        Request::IsBusy { gpu } => encode(mig::is_busy(&device(GpuId::Uuid(gpu))?)?),
        Request::SetMode { gpu, enabled } => encode(mig::set_mode(&device(GpuId::Uuid(gpu))?, enabled)?),
        Request::Change { gpu, change } => mig::change(&device(GpuId::Uuid(gpu))?, change).and_then(encode),
    }
}
