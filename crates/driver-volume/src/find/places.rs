//! Where installs keep the driver's files, relative to their root.

use std::path::PathBuf;

use crate::elf::Machine;

/// The `ld.so.cache` files. Talos keeps glibc and its cache under `/usr/local/glibc`.
pub(super) const CACHES: [&str; 2] = ["/etc/ld.so.cache", "/usr/local/glibc/etc/ld.so.cache"];

pub(super) fn libraries(machine: Machine) -> Vec<PathBuf> {
    let debian = [Some(machine), machine.companion()].into_iter().flatten().flat_map(|machine| {
        let directory = PathBuf::from("/usr/lib").join(machine.triplet());
        let unmerged = PathBuf::from("/lib").join(machine.triplet());
        [directory, unmerged]
            .into_iter()
            .flat_map(|directory| [directory.clone(), directory.join("nvidia/current")])
    });
    let others = [
        "/usr/lib64", // RHEL
        "/usr/lib",
        "/lib64", // GKE
        "/lib",
        "/usr/lib32",             // Arch
        "/run/opengl-driver/lib", // NixOS
        "/run/opengl-driver-32/lib",
        "/opt/nvidia/current/usr/lib64", // Flatcar
        "/var/lib/nvidia/lib64",         // Container-Optimized OS
        "/usr/local/glibc/usr/lib",      // Talos
        "/usr/local/glibc/lib",
        "/usr/local/lib",
        "/usr/lib/nvidia/tesla", // Bottlerocket
        "/",                     // an unpacked installer
    ];
    debian.chain(others.map(PathBuf::from)).collect()
}

pub(super) const PROGRAMS: [&str; 12] = [
    "/usr/bin",
    "/usr/sbin",
    "/bin",
    "/sbin",
    "/usr/local/bin", // Talos
    "/usr/local/sbin",
    "/run/current-system/sw/bin",    // NixOS
    "/opt/bin",                      // Flatcar, Gentoo
    "/var/lib/nvidia/bin",           // Container-Optimized OS
    "/usr/libexec/nvidia/tesla/bin", // Bottlerocket
    "/usr/lib/nvidia/current",       // Debian
    "/",
];

/// The firmware directories: the kernel's, in its search order, then those of GKE and NixOS.
pub(super) fn firmware() -> Vec<PathBuf> {
    let system = rustix::system::uname();
    let release = system.release().to_string_lossy();
    let kernel = [format!("updates/{release}"), "updates".into(), release.to_string(), String::new()];
    let others = ["/usr/lib/firmware", "/firmware", "/run/current-system/firmware"].map(PathBuf::from);
    kernel.iter().map(|directory| PathBuf::from("/lib/firmware").join(directory)).chain(others).collect()
}

/// The parents of `vulkan`, `glvnd` and the like. GKE has them at the top.
pub(super) const LOADER_FILES: [&str; 6] =
    ["/etc", "/usr/local/share", "/usr/share", "/run/opengl-driver/share", "/run/opengl-driver/etc", "/"];

/// The caller's `extra` directories, followed by the `known` ones.
pub(super) fn with_extra(
    extra: &[PathBuf],
    known: impl IntoIterator<Item = impl Into<PathBuf>>,
) -> Vec<PathBuf> {
    extra.iter().cloned().chain(known.into_iter().map(Into::into)).collect()
}
