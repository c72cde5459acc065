//! Compiles the simulated driver's files, which `gpu-sim` then carries inside itself.
//!
//! Cargo can neither install a shared library nor hand one to another package's tests. These use only
//! the standard library, so plain `rustc` builds them.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const FILES: [(&str, &str, &[&str]); 11] = [
    ("libnvidia-ml.so", "nvml/main.rs", &["--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libnvidia-ml.so.1"]),
    ("libcuda.so", "cuda.rs", &["--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libcuda.so.1"]),
    (
        "libnvidia-ptxjitcompiler.so",
        "ptxjit.rs",
        &["--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libnvidia-ptxjitcompiler.so.1"],
    ),
    ("libnvfm.so", "nvfm.rs", &["--crate-type=cdylib", "-Clink-arg=-Wl,-soname,libnvfm.so.1"]),
    ("libgpu-sim-sysfs.so", "sysfs.rs", &["--crate-type=cdylib"]),
    ("nvidia-smi", "smi/main.rs", &[]),
    ("nvidia-cuda-mps-control", "mps/control.rs", &[]),
    ("nvidia-cuda-mps-server", "mps/server.rs", &[]),
    ("nvidia-imex", "imex/daemon.rs", &[]),
    ("nvidia-imex-ctl", "imex/control.rs", &[]),
    // It runs chrooted to the simulated root, which has no libc.
    ("nvidia-modprobe", "nvidia_modprobe.rs", &["-Ctarget-feature=+crt-static"]),
];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=driver\ncargo::rerun-if-changed=src/model");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    // NVIDIA's files need only glibc, so these must not need an image to have libgcc_s.
    fs::write(out.join("libgcc_s.so"), "INPUT(-lgcc_eh)\n")?;

    for (name, source, flags) in FILES {
        let mut rustc = Command::new(env::var("RUSTC")?);
        rustc.args([
            "--edition=2024",
            "--cap-lints=allow",
            "-Copt-level=2",
            "-Cpanic=abort",
            "-Cstrip=symbols",
        ]);
        rustc.args(flags).arg("--target").arg(env::var("TARGET")?).arg("-L").arg(&out);
        rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
        if !rustc.arg(format!("driver/{source}")).arg("-o").arg(out.join(name)).status()?.success() {
            return Err(format!("cannot compile driver/{source}").into());
        }
    }
    Ok(())
}
