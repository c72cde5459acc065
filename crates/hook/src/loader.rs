//! Tells the image's dynamic loader where the driver is.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use driver_volume::MOUNT_POINT;
use driver_volume::elf::Machine;
use driver_volume::ld_cache::{self, Cache};

use crate::compat::Choice;
use crate::names::STAGING;
use crate::rootfs::Rootfs;
use crate::volume::Volume;

const MAX_CONFIG_BYTES: u64 = 64 << 10;
const MAX_OTHER_ENTRIES: usize = 1024;
/// This name sorts first, so that the driver's directories take precedence when the image runs `ldconfig`.
const CONFIG_NAME: &str = "00-gpu-dra.conf";

/// A name that the loader must resolve, and where to.
pub(crate) struct Library {
    pub(crate) name: String,
    pub(crate) path: String,
    pub(crate) machine: Machine,
}

/// The volume's libraries. The image's compat libraries, if chosen, replace those of the same name.
pub(crate) fn libraries(volume: &Volume, choice: &Choice) -> Vec<Library> {
    let native = volume.manifest.machine;
    let mut all: Vec<Library> = (choice.compat_libraries.iter())
        .map(|(name, path)| Library { name: name.clone(), path: path.clone(), machine: native })
        .collect();
    for machine in [Some(native), native.companion()].into_iter().flatten() {
        let directory = machine.volume_directory();
        let is_replaced = |name: &str| machine == native && choice.compat_libraries.contains_key(name);
        all.extend(volume.manifest.names_in(directory).filter(|name| !is_replaced(name)).map(|name| {
            Library { name: name.into(), path: format!("{}/{directory}/{name}", volume.path), machine }
        }));
    }
    all
}

/// Adds the libraries to `ld.so.cache`, ahead of the image's own entries. `others` receives the directories
/// of the image's entries that have the same names.
pub(crate) fn update_cache(
    rootfs: &Rootfs,
    libraries: &[Library],
    others: &mut Vec<PathBuf>,
) -> io::Result<()> {
    // The loader cannot use a missing or damaged cache either, so start a new one. An oversized cache may be
    // valid, so keep it.
    let bytes = match rootfs.root.read("/etc/ld.so.cache", ld_cache::MAX_BYTES) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => return Err(error),
        other => other.unwrap_or_default(),
    };
    let mut cache = Cache::parse(&bytes).unwrap_or_default();
    let names = BTreeSet::from_iter(libraries.iter().map(|library| library.name.as_bytes()));
    cache.retain(|entry| {
        let path = std::str::from_utf8(entry.path).unwrap_or_default();
        let directory = Path::new(path).parent().filter(|_| names.contains(entry.name));
        others.extend(directory.filter(|_| others.len() < MAX_OTHER_ENTRIES).map(PathBuf::from));
        // Docker and Podman reuse the root filesystem across restarts, so drop the entries of an earlier
        // driver.
        !(path.starts_with(MOUNT_POINT) || path.starts_with(STAGING)) || rootfs.has(path)
    });
    // In reverse, so that 64-bit entries come first, as tools that read `ldconfig -p` expect.
    for library in libraries.iter().rev() {
        cache.prefer(ld_cache::Library::new(&library.name, &library.path, library.machine));
    }
    rootfs.directory("/etc")?.write("ld.so.cache", &cache.to_bytes())
}

/// Keeps the driver in the cache when the image runs `ldconfig`. Runtimes hide the output of a successful
/// hook, so the file's comments also record the choice of `libcuda` and the warnings.
pub(crate) fn configure_ldconfig(
    rootfs: &Rootfs,
    volume: &Volume,
    choice: &Choice,
    warnings: &[String],
) -> io::Result<()> {
    let mut lines = vec![format!("# libcuda: {choice}")];
    lines.extend(warnings.iter().map(|warning| format!("# warning: {}", warning.replace('\n', " "))));
    lines.extend(choice.compat_directory.clone());
    lines.extend([format!("{}/lib64", volume.path), format!("{}/lib\n", volume.path)]);
    rootfs.directory("/etc/ld.so.conf.d")?.write(CONFIG_NAME, lines.join("\n").as_bytes())?;

    let main = read_config(rootfs, "/etc/ld.so.conf")?;
    let includes_ours = |line: &str| {
        line.trim_start().starts_with("include")
            && (line.contains("ld.so.conf.d/*") || line.contains(CONFIG_NAME))
    };
    let main = match main {
        Some(main) if main.lines().any(includes_ours) => return Ok(()),
        Some(main) => format!("include /etc/ld.so.conf.d/{CONFIG_NAME}\n{main}"),
        None => "include /etc/ld.so.conf.d/*.conf\n".into(),
    };
    rootfs.directory("/etc")?.write("ld.so.conf", main.as_bytes())
}

/// Adds the volume to musl's path file. That file replaces musl's default directories, so a new file lists
/// them too.
pub(crate) fn update_musl_path(rootfs: &Rootfs, volume: &Volume) -> io::Result<()> {
    let loader = format!("ld-musl-{}", volume.manifest.machine.triplet().trim_end_matches("-linux-gnu"));
    if !rootfs.has(format!("/lib/{loader}.so.1")) {
        return Ok(());
    }
    let (name, ours) = (format!("{loader}.path"), format!("{}/lib64", volume.path));
    let own =
        read_config(rootfs, &format!("/etc/{name}"))?.unwrap_or("/lib\n/usr/local/lib\n/usr/lib".into());
    if own.split([':', '\n']).any(|directory| directory == ours) {
        return Ok(());
    }
    rootfs.directory("/etc")?.write(&name, format!("{}\n{ours}\n", own.trim_end()).as_bytes())
}

fn read_config(rootfs: &Rootfs, path: &str) -> io::Result<Option<String>> {
    match rootfs.root.read(path, MAX_CONFIG_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => String::from_utf8(other?).map(Some).map_err(io::Error::other),
    }
}
