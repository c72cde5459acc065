//! Support for the end-to-end tests. They need root, so plain `cargo test` ignores them and `hack/test` runs them.

#![allow(clippy::unwrap_used)]

mod cluster;
mod container;
mod device_plugin;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

pub use cluster::{Cluster, SIMULATED};
pub use container::{Container, Runtime};
pub use device_plugin::DevicePlugin;
use testkit::stdout_of;

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().join(path)
}

/// One of the workspace's programs, as `cargo build` left it.
pub fn program(name: &str) -> PathBuf {
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(name)
}

/// One of the real root filesystems that `hack/test-root` makes.
pub fn test_root(name: &str) -> PathBuf {
    static ONE_DOWNLOAD_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_DOWNLOAD_AT_A_TIME.lock();
    stdout_of(Command::new(repository("hack/test-root")).arg(name)).trim_end().into()
}

/// Compiles `fixtures/dlopen.c` into a root, as `/usr/bin/dlopen`.
pub fn add_dlopen(root: &Path) {
    std::fs::create_dir_all(root.join("usr/bin")).unwrap();
    stdout_of(
        Command::new("cc")
            .arg(repository("tests/fixtures/dlopen.c"))
            .arg("-o")
            .arg(root.join("usr/bin/dlopen")),
    );
}

/// Copies a tree into a directory.
pub fn copy(from: &Path, to: &Path) {
    stdout_of(Command::new("cp").arg("-aT").args([from, to]));
}

/// A shell script that stops at its first failure, in a mount namespace of its own.
pub fn with_own_mounts(script: &str) -> Command {
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-euc", script, "sh"]);
    command
}
