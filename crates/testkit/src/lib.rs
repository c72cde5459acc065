//! Drives the real plugin binary without a cluster or root: a simulated GPU node, with stand-ins for
//! the API server and the kubelet. Like an assertion, everything here panics on failure.

#![allow(clippy::unwrap_used)]

mod api;
mod containerd;
pub mod elf;
mod go_driver;
pub mod grpc;
mod host;
mod kubelet;
mod plugin;
mod protobuf;

use std::fmt::Debug;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use api::{ApiServer, Availability};
pub use containerd::Containerd;
pub use go_driver::{GoClaim, GoDriver};
pub use host::{Host, NODE, Pod, result};
pub use kubelet::{Claim, Device, Kubelet, Prepared, probe};
pub use plugin::Plugin;

/// Far longer than anything takes, so that a busy machine fails no test.
const PATIENCE: Duration = Duration::from_secs(120);

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
});

/// Waits until what `look` sees is `wanted`, and returns it.
#[track_caller]
pub fn wait_for<T: Debug>(what: &str, mut look: impl FnMut() -> T, wanted: impl Fn(&T) -> bool) -> T {
    let start = Instant::now();
    loop {
        let seen = look();
        if wanted(&seen) {
            return seen;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}; last saw {seen:#?}");
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(300)));
    }
}

/// Waits until something holds.
#[track_caller]
pub fn wait_until(what: &str, holds: impl FnMut() -> bool) {
    wait_for(what, holds, |holds| *holds);
}

/// The names in a directory, sorted. An absent one has none.
pub fn names_in(directory: impl AsRef<std::path::Path>) -> Vec<String> {
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Writes a file, and the directories above it.
pub fn write(path: impl AsRef<std::path::Path>, content: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
}

/// Makes a symbolic link, and the directories above it.
pub fn link(path: impl AsRef<std::path::Path>, target: impl AsRef<std::path::Path>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::os::unix::fs::symlink(target, path).unwrap();
}

/// Runs a command that must succeed, and returns what it printed.
#[track_caller]
pub fn stdout_of(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?}: {}\n{out}{err}", output.status);
    out
}

/// Runs a command that must fail by its own exit, and returns its complaint.
#[track_caller]
pub fn complaint_of(command: &mut std::process::Command) -> String {
    let output = command.output().unwrap();
    assert!(matches!(output.status.code(), Some(1..100)), "{command:?}: {output:?}");
    String::from_utf8_lossy(&output.stderr).into_owned()
}

/// Asserts that a text has a part, and shows both if not.
#[track_caller]
pub fn assert_has(text: impl AsRef<str>, part: impl AsRef<str>) {
    assert!(text.as_ref().contains(part.as_ref()), "{:?} is not in:\n{}", part.as_ref(), text.as_ref());
}

/// The entries of an `ld.so.cache`, as this machine's `ldconfig -p` prints them.
pub fn listed_by_ldconfig(cache: &std::path::Path) -> Vec<String> {
    let listing = stdout_of(std::process::Command::new("/sbin/ldconfig").args(["-p", "-C"]).arg(cache));
    listing.lines().filter_map(|line| line.strip_prefix('\t')).map(String::from).collect()
}
