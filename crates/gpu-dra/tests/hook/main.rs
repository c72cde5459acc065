//! Tests the hook binary on directories that stand in for images. Tests that need mounts or a real loader are in the
//! end-to-end suite.

#![allow(clippy::unwrap_used)]

mod compat;
mod hostile;
mod ordinary;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use driver_volume::elf::Machine;
use driver_volume::{Search, Store};
use serde_json::json;
use testkit::elf::{Library, NATIVE};

const HOOK: &str = env!("CARGO_BIN_EXE_gpu-dra-hook");

/// An OCI bundle with an empty image, and a volume of driver 550.
struct Bundle {
    directory: tempfile::TempDir,
    volume: PathBuf,
}

impl Bundle {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let at = |path: &str| directory.path().join(path);
        for stem in ["libnvidia-ml", "libcuda", "libnvidia-ptxjitcompiler", "libnvidia-allocator"] {
            let library = Library::new(NATIVE, &format!("{stem}.so.1"));
            testkit::write(at(&format!("driver/usr/lib64/{stem}.so.550.163.01")), library.bytes());
        }
        testkit::write(at("driver/usr/bin/nvidia-smi"), "#!/bin/sh");
        testkit::write(at("driver/etc/vulkan/icd.d/nvidia_icd.json"), "{}");
        let volume =
            Store::open(at("volumes")).unwrap().build(&Search::new(at("driver")).find().unwrap()).unwrap();

        fs::create_dir(at("rootfs")).unwrap();
        testkit::write(
            at("state.json"),
            json!({"ociVersion": "1.2.0", "id": "c", "bundle": at("")}).to_string(),
        );
        let bundle = Self { volume: volume.path().into(), directory };
        bundle.configure("rootfs", "/usr/sbin:/usr/bin");
        bundle
    }

    fn configure(&self, root: &str, search_path: &str) {
        let config = json!({"root": {"path": root}, "process": {"env": [format!("PATH={search_path}")]}});
        testkit::write(self.directory.path().join("config.json"), config.to_string());
    }

    /// A path of the image.
    fn at(&self, path: &str) -> PathBuf {
        self.directory.path().join("rootfs").join(path.trim_start_matches('/'))
    }

    fn command(&self) -> Command {
        let mut hook = Command::new(HOOK);
        hook.args(["setup", "--volume"]).arg(&self.volume);
        hook.stdin(File::open(self.directory.path().join("state.json")).unwrap());
        hook
    }

    fn run(&self) {
        testkit::stdout_of(&mut self.command());
    }

    /// The path that the image's loader cache gives for a library name.
    fn cached(&self, name: &str) -> String {
        let entries = testkit::listed_by_ldconfig(&self.at("/etc/ld.so.cache"));
        let first = entries.iter().find(|entry| entry.starts_with(&format!("{name} (")));
        first.map(|entry| entry.split(" => ").nth(1).unwrap().into()).unwrap_or_default()
    }

    fn link_target(&self, path: &str) -> String {
        fs::read_link(self.at(path)).map(|target| target.display().to_string()).unwrap_or_default()
    }

    fn text(&self, path: &str) -> String {
        fs::read_to_string(self.at(path)).unwrap()
    }

    fn report(&self) -> String {
        self.text("/etc/ld.so.conf.d/00-gpu-dra.conf")
    }
}

fn debian_libraries() -> String {
    format!("/usr/lib/{}", Machine::NATIVE.triplet())
}

/// Every path below a directory with its type, size, mode and link target.
fn snapshot(directory: PathBuf) -> Vec<String> {
    let listing =
        testkit::stdout_of(Command::new("find").arg(directory).args(["-printf", "%P %y %s %m %l\\n"]));
    let mut lines: Vec<_> = listing.lines().map(String::from).collect();
    lines.sort();
    lines
}
