//! Tells the image's dynamic loader where the driver is.

use std::io::{self, ErrorKind};

use driver_volume::elf::Machine;
use driver_volume::ld_cache::{self, Cache};
use driver_volume::{COMPAT_DIRECTORY, MOUNT_POINT, Manifest};

use crate::compat::Choice;
use crate::rootfs::Rootfs;

const MAX_CONFIG_BYTES: u64 = 64 << 10;
/// Sorts first, so that its directories win when the image runs `ldconfig`.
const CONFIG_NAME: &str = "00-gpu-dra.conf";

/// A name that the loader must resolve, and where to.
pub(crate) struct Library {
    pub(crate) name: String,
    pub(crate) path: String,
    pub(crate) machine: Machine,
}

/// The volume's libraries, with the image's compat ones in their place where those were chosen.
pub(crate) fn libraries(volume: &Manifest, choice: &Choice) -> Vec<Library> {
    let mut all: Vec<Library> = (choice.compat_libraries.iter())
        .map(|(name, file)| Library {
            name: name.clone(),
            path: format!("{COMPAT_DIRECTORY}/{file}"),
            machine: volume.machine,
        })
        .collect();
    for machine in [Some(volume.machine), volume.machine.companion()].into_iter().flatten() {
        let directory = machine.volume_directory();
        let is_replaced =
            |name: &str| machine == volume.machine && choice.compat_libraries.contains_key(name);
        all.extend(volume.names_in(directory).filter(|name| !is_replaced(name)).map(|name| Library {
            name: name.into(),
            path: format!("{MOUNT_POINT}/{directory}/{name}"),
            machine,
        }));
    }
    all
}

/// Puts the libraries ahead of the image's own entries, which stay as they are.
pub(crate) fn update_cache(rootfs: &Rootfs, libraries: &[Library]) -> io::Result<()> {
    // A cache that is absent, damaged or no file is no use to the loader either. A huge one may be.
    let bytes = match rootfs.root.read("/etc/ld.so.cache", ld_cache::MAX_BYTES) {
        Err(error) if error.kind() == ErrorKind::FileTooLarge => return Err(error),
        other => other.unwrap_or_default(),
    };
    let mut cache = Cache::parse(&bytes).unwrap_or_default();
    // Docker and Podman keep a root across restarts, with the entries of an earlier driver.
    let volume = format!("{MOUNT_POINT}/");
    cache.retain(|entry| {
        let in_volume = std::str::from_utf8(entry.path).ok().filter(|path| path.starts_with(&volume));
        in_volume.is_none_or(|path| libraries.iter().any(|library| library.path == path))
    });
    // In reverse, so that 64-bit entries come first, as tools that read `ldconfig -p` expect.
    for library in libraries.iter().rev() {
        cache.prefer(ld_cache::Library::new(&library.name, &library.path, library.machine));
    }
    rootfs.directory("/etc")?.write("ld.so.cache", &cache.to_bytes())
}

/// Keeps the driver in the cache when the image runs `ldconfig`. A runtime shows nothing that a
/// successful hook prints, so the file's comments are also where a user reads what the hook did.
pub(crate) fn configure_ldconfig(rootfs: &Rootfs, choice: &Choice, warnings: &[String]) -> io::Result<()> {
    let mut lines = vec![format!("# libcuda: {choice}")];
    lines.extend(warnings.iter().map(|warning| format!("# warning: {}", warning.replace('\n', " "))));
    lines.extend((!choice.compat_libraries.is_empty()).then(|| COMPAT_DIRECTORY.into()));
    lines.extend([format!("{MOUNT_POINT}/lib64"), format!("{MOUNT_POINT}/lib\n")]);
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

/// musl has no cache. Its one file replaces the default directories, so those are written too.
pub(crate) fn update_musl_path(rootfs: &Rootfs, machine: Machine) -> io::Result<()> {
    let loader = format!("ld-musl-{}", machine.triplet().trim_end_matches("-linux-gnu"));
    if !rootfs.has(format!("/lib/{loader}.so.1")) {
        return Ok(());
    }
    let (name, ours) = (format!("{loader}.path"), format!("{MOUNT_POINT}/lib64"));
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
