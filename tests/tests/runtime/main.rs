//! The volume, the hook and the device rules under the real kernel, runc, crun, glibc's loader and Debian's real NVIDIA drivers.

#![allow(clippy::unwrap_used)]

mod cgroup;
mod full_disk;
mod host;
mod images;
mod imex;
mod mounts;
mod mps;
mod real_drivers;
mod runtimes;
mod search_order;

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

/// A container of one of the test roots, with the real 550 driver.
fn container_of(image: &str) -> e2e::Container {
    let container = e2e::Container::new(&test_root(image), &real_volume(550));
    e2e::add_dlopen(&container.rootfs());
    container
}

/// The same of the usual image, under each runtime.
fn on_each_runtime() -> [e2e::Container; 2] {
    [e2e::Runtime::Runc, e2e::Runtime::Crun].map(|runtime| {
        let mut container = container_of("base");
        container.runtime = runtime;
        container
    })
}

/// The real 550 `libcuda` answers so when it has loaded, and found no kernel module.
const HOSTS_CUDA: &str = "cuInit=100";

/// The real `nvidia-smi` says this when it has loaded NVML, and found no kernel module.
#[track_caller]
fn assert_nvidia_smi_finds_nvml(container: &mut e2e::Container) {
    let output = container.command(&["nvidia-smi"]).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("couldn't communicate with the NVIDIA driver"), "{output:?}");
}
