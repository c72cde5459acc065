//! `libgpu-sim-sysfs.so`: preloaded into a program, it acts on writes to a simulated PCI bus as the kernel would.
//!
//! Like the kernel, it acts before the write returns, and an unbind waits while the device is open.

#![allow(unsafe_code)]

#[path = "../src/model/mod.rs"]
pub mod model;

use std::ffi::{c_int, c_void};
use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use model::pci::{AUDIO, NVIDIA, VFIO};
use model::state::{DIRECTORY, HOLDERS, State};
use model::storage::journal;

const ATTRIBUTES: [&str; 5] = ["bind", "unbind", "driver_override", "reset", "drivers_probe"];
const ENODEV: c_int = 19;
const SIGKILL: c_int = 9;
/// Names a file with a number. The writer's parent is killed after that many writes, on a real bus too.
const KILL_AFTER: &str = "GPU_SIM_KILL_AFTER";

#[repr(C)]
struct Buffer(*const c_void, usize);

unsafe extern "C" {
    fn writev(file: c_int, buffers: *const Buffer, count: c_int) -> isize;
    fn kill(process: u32, signal: c_int) -> c_int;
    fn __errno_location() -> *mut c_int;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(file: c_int, bytes: *const c_void, count: usize) -> isize {
    // SAFETY: these are the caller's own arguments.
    let for_real = || unsafe { writev(file, &Buffer(bytes, count), 1) };
    // SAFETY: the caller offers this many bytes.
    let line = (file > 2 && (1..64).contains(&count)).then(|| unsafe { std::slice::from_raw_parts(bytes.cast(), count) });
    let Some(text) = line.and_then(|line| std::str::from_utf8(line).ok()?.strip_suffix('\n')) else { return for_real() };
    let link = fs::read_link(format!("/proc/self/fd/{file}")).unwrap_or_default();
    let path = Path::new(link.to_str().unwrap_or_default().trim_end_matches(" (deleted)"));
    if !ATTRIBUTES.iter().any(|name| path.ends_with(name)) {
        return for_real();
    }
    let written = match path.ancestors().find(|root| root.join(DIRECTORY).is_dir() && path.starts_with(root.join("sys"))) {
        None => for_real(),
        Some(root) if act(root, path, text).is_some() => count as isize,
        Some(_) => {
            // SAFETY: every thread has an errno.
            unsafe { *__errno_location() = ENODEV };
            return -1;
        }
    };
    if written >= 0 {
        count_down();
    }
    written
}

fn act(root: &Path, path: &Path, text: &str) -> Option<()> {
    let (name, directory) = (path.file_name()?.to_str()?, path.parent()?.file_name()?.to_str()?);
    let address = if ["driver_override", "reset"].contains(&name) { directory } else { text };
    let (gpu, function) = State::load(root).ok()?.function_at(address)?;
    let change = |change: &dyn Fn(&mut State) -> bool| State::update(root, change).ok()?.then_some(());
    journal(root, format!("{name} {directory} {text}").trim_end());
    match name {
        "driver_override" => change(&|state| {
            state.gpus[gpu].pci.functions[function].driver_override = (!text.is_empty()).then(|| text.into());
            true
        }),
        "reset" => change(&|state| {
            state.gpus[gpu].reset();
            !state.gpus[gpu].lost
        }),
        "bind" => change(&|state| state.bind(gpu, function, directory)),
        "drivers_probe" => change(&|state| [NVIDIA, AUDIO, VFIO].iter().any(|driver| state.bind(gpu, function, driver)) || true),
        _ => loop {
            let (state, clients) = (State::load(root).ok()?, File::open(root.join(format!("{HOLDERS}/{gpu}"))).ok()?);
            let is_open = match state.driver_of(gpu, function).filter(|driver| *driver == directory)? {
                NVIDIA => state.gpus[gpu].is_in_use() || clients.try_lock().is_err(),
                driver => driver == VFIO && state.gpus[gpu].pci.has_vm,
            };
            if !is_open {
                return State::update(root, |state| state.unbind(gpu, function)).ok();
            }
            std::thread::sleep(Duration::from_millis(10));
        },
    }
}

fn count_down() -> Option<()> {
    let file = std::env::var_os(KILL_AFTER)?;
    let left = fs::read_to_string(&file).ok()?.trim().parse::<u32>().ok()?.checked_sub(1)?;
    fs::write(file, left.to_string()).ok()?;
    // SAFETY: the call has no pointer.
    (left == 0).then(|| drop(unsafe { kill(std::os::unix::process::parent_id(), SIGKILL) }))
}
