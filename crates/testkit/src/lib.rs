//! Drives the real plugin binary without a cluster or root: a simulated GPU node, with stand-ins for
//! the API server and the kubelet. Like an assertion, everything here panics on failure.

#![allow(clippy::unwrap_used)]

mod api;
mod configs;
mod containerd;
pub mod domains;
pub mod elf;
mod files;
mod go_driver;
pub mod grpc;
mod host;
mod kubelet;
mod names;
mod plugin;
mod protobuf;
mod runtime;
mod wait;

pub use api::{ApiServer, Availability};
pub use configs::{ConfigCase, config_cases};
pub use containerd::Containerd;
pub use files::{link, names_in, write};
pub use go_driver::{GoClaim, GoDriver};
pub use host::{Host, Pod, result};
pub use kubelet::{Claim, Device, Kubelet, Prepared, probe};
pub use names::NODE;
pub use plugin::Plugin;
pub use wait::{wait_for, wait_until};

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

/// A table's text with one space between its columns.
pub fn single_spaced(text: &str) -> String {
    Vec::from_iter(text.split(' ').filter(|word| !word.is_empty())).join(" ")
}
