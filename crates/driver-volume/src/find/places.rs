//! Where installs keep the driver's files, relative to their root.

use std::path::PathBuf;

use crate::elf::Machine;

/// Talos keeps its glibc, and that one's cache, apart from the system.
pub(super) const CACHES: [&str; 2] = ["/etc/ld.so.cache", "/usr/local/glibc/etc/ld.so.cache"];

pub(super) fn libraries(machine: Machine) -> Vec<PathBuf> {
    let debian = [Some(machine), machine.companion()].into_iter().flatten().flat_map(|machine| {
        let directory = PathBuf::from("/usr/lib").join(machine.triplet());
        [directory.clone(), directory.join("nvidia/current"), PathBuf::from("/lib").join(machine.triplet())]
    });
    let others = [
        "/usr/lib64", // RHEL
        "/usr/lib",
        "/lib64", // GKE
        "/lib",
        "/usr/local/glibc/usr/lib", // Talos
        "/usr/local/glibc/lib",
        "/usr/local/lib",
        "/usr/lib/nvidia/tesla", // Bottlerocket
        "/",                     // an unpacked installer
    ];
    debian.chain(others.map(PathBuf::from)).collect()
}

pub(super) const PROGRAMS: [&str; 8] = [
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin",                // Talos
    "/usr/libexec/nvidia/tesla/bin", // Bottlerocket
    "/usr/lib/nvidia/current",       // Debian
    "/",
];

/// In the kernel's order, then GKE's place.
pub(super) fn firmware() -> Vec<PathBuf> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let kernel = [format!("updates/{release}"), "updates".into(), release.to_string(), String::new()];
    let others = ["/usr/lib/firmware", "/firmware"].map(PathBuf::from);
    kernel.iter().map(|directory| PathBuf::from("/lib/firmware").join(directory)).chain(others).collect()
}

/// The parents of `vulkan`, `glvnd` and the like. GKE has them at the top.
pub(super) const LOADER_FILES: [&str; 4] = ["/etc", "/usr/local/share", "/usr/share", "/"];
