//! The library volume, the hook, and the disk that they are on.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use driver_volume::{Driver, Item, Volume};
use node::HOOK_FILE;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::finding::{Finding, RESTART, failed, not_installed, note, ok, unchecked};
use crate::local::Local;

pub fn volume(local: &Local<'_>, driver: Option<&Driver>, volume: Option<&Volume>) -> Vec<Finding> {
    let finding = match (volume, local.version(driver)) {
        (Some(volume), _) => ok(format!("{} has all of its files", volume.path().display())),
        _ if local.used_store.is_none() => return not_installed(),
        (None, Some(version)) if driver.is_some() && local.overrides.maintenance.is_none() => {
            let names = local.volumes().and_then(|volumes| volumes.names().ok()).unwrap_or_default();
            let state = match names.iter().any(|name| name.starts_with(&format!("{version}-"))) {
                true => "lacks a file, or has one of the wrong size",
                false => "is missing",
            };
            failed(format!("the volume of {version} in {} {state}", local.volume_root.display()), RESTART)
        }
        _ => unchecked("the plugin has no driver to copy now"),
    };
    vec![finding]
}

pub fn hook(local: &Local<'_>) -> Vec<Finding> {
    let path = local.volume_root.join(HOOK_FILE);
    let (name, source) =
        (path.display(), std::env::current_exe().and_then(|own| fs::read(own.with_file_name(hook::PROGRAM))));
    let has_volume =
        || local.volumes().is_some_and(|volumes| volumes.names().is_ok_and(|names| !names.is_empty()));
    let is_executable = path.metadata().is_ok_and(|file| file.permissions().mode() & 0o100 != 0);
    let is_noexec =
        |path: &Path| statvfs(path).is_ok_and(|disk| disk.f_flag.contains(StatVfsMountFlags::NOEXEC));
    let finding = match (fs::read(&path), source) {
        _ if local.used_store.is_none() => return not_installed(),
        (Err(_), _) if !has_volume() => unchecked("the plugin installs it after the first volume"),
        (Err(cause), _) => failed(format!("cannot read {name}: {cause}"), RESTART),
        _ if !is_executable => {
            failed(format!("{name} is not executable"), format!("run `chmod 755 {name}` on the host"))
        }
        _ if is_noexec(&path) || is_noexec(&local.host.through_host_root(&path)) => {
            failed(format!("{name} is on a noexec mount"), RESTART)
        }
        (Ok(installed), Ok(source)) if installed == source => ok(format!("{name} is whole and executable")),
        (Ok(installed), Ok(source))
            if source.starts_with(&installed) || !installed.starts_with(b"\x7fELF") =>
        {
            failed(format!("{name} is damaged"), RESTART)
        }
        (Ok(_), Ok(_)) => note(format!("{name} differs from this release's, as it may during an upgrade")),
        (Ok(_), Err(cause)) => {
            unchecked(format!("{name} is executable, but there is none beside gpu-dra to compare: {cause}"))
        }
    };
    vec![finding]
}

pub fn disk(local: &Local<'_>, driver: Option<&Driver>, volume: Option<&Volume>) -> Vec<Finding> {
    let root = local.volume_root.display();
    let Some(disk) = local.volume_root.ancestors().find_map(|directory| statvfs(directory).ok()) else {
        return vec![unchecked(format!("cannot tell the free space of {root}"))];
    };
    let Some(manifest) =
        driver.map(Driver::manifest).or_else(|| volume.map(|volume| volume.manifest().clone()))
    else {
        return vec![unchecked("without a driver, the size of its volume is unknown")];
    };
    let size = |item: &Item| if let Item::File { size } = item { *size } else { 0 };
    let (needed, free) =
        (manifest.items.values().map(size).sum::<u64>(), disk.f_bavail.saturating_mul(disk.f_frsize));
    let detail =
        format!("{root} has {} MiB free, and a volume takes {} MiB", free >> 20, needed.div_ceil(1 << 20));
    vec![match volume {
        _ if free >= needed => ok(detail),
        Some(_) => note(format!("{detail}, so the next driver's won't fit")),
        None => {
            failed(detail, "free some space, or set --volume-root (Helm: kubeletPlugin.volumeDirectoryPath)")
        }
    }]
}
