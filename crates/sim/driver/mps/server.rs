//! The simulated `nvidia-cuda-mps-server`. It checks its devices, and serves nobody.

mod common;
#[path = "../../src/model/mod.rs"]
pub mod model;

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::parent_id;
use std::process::ExitCode;
use std::time::Duration;

use model::identity::View;

/// Whether this process can use the device of this index or UUID.
fn is_usable(view: &View, name: &str) -> bool {
    view.visible_gpus().into_iter().enumerate().any(|(ordinal, index)| {
        let gpu = &view.state.gpus[index];
        let is_partition = |(instance, compute)| model::mig::uuid(&gpu.uuid, instance, compute) == name;
        let is_whole = !gpu.mig.enabled && (gpu.uuid == name || ordinal.to_string() == name);
        !gpu.lost && (is_whole || gpu.mig.devices().any(is_partition))
    })
}

fn serve() -> io::Result<()> {
    let control = parent_id();
    let devices = std::env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0".into());
    let view = View::now().filter(View::matches_module);
    if !view.is_some_and(|view| devices.split(',').all(|name| is_usable(&view, name))) {
        return Err(io::Error::other("no CUDA-capable device is detected"));
    }
    let mut socket = UnixStream::connect(common::pipe_directory().join("control"))?;
    writeln!(socket, "\0{}", std::process::id())?;
    while parent_id() == control {
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

fn main() -> ExitCode {
    common::log("Other", "Startup");
    serve()
        .inspect_err(|cause| common::log("Other", &format!("Failed to start : {cause}")))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
