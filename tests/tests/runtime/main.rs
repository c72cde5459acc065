//! The volume, the hook and the device rules under the real kernel, runc, glibc's loader and Debian's real NVIDIA drivers.

#![allow(clippy::unwrap_used)]

mod cgroup;
mod full_disk;
mod host;
mod images;
mod mps;
mod real_drivers;

use std::path::{Path, PathBuf};
use std::process::Command;

use e2e::{program, test_root};
use testkit::stdout_of;

fn build_volume(driver_root: &Path, output: &Path) -> Command {
    let mut command = Command::new(program("gpu-dra"));
    command.args(["volume", "build", "--driver-root"]).arg(driver_root).arg("--output").arg(output);
    command
}

/// The volume of one of Debian's drivers. It is kept between runs, where any user can reach it.
fn real_volume(branch: u32) -> PathBuf {
    let root = test_root(&format!("driver-{branch}"));
    stdout_of(&mut build_volume(&root, &root.with_extension("volumes"))).trim_end().into()
}

/// The real `nvidia-smi` says this when it has loaded NVML, and found no kernel module.
#[track_caller]
fn assert_nvidia_smi_finds_nvml(container: &mut e2e::Container) {
    let output = container.command(&["nvidia-smi"]).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("couldn't communicate with the NVIDIA driver"), "{output:?}");
}
