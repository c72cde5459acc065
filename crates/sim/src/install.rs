//! The driver's files, laid out as Ubuntu's packages have them.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use driver_volume::elf::Machine;
use driver_volume::ld_cache::{Cache, Library};

use crate::model::state::State;
use crate::model::{identity, tree};

macro_rules! built {
    ($name:literal) => {
        ($name, include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))
    };
}

const TOO_LONG: &str = "its path is too long or not UTF-8";

const LIBRARIES: [(&str, &[u8]); 3] = [built!("libnvidia-ml.so"), built!("libcuda.so"), COMPILER];
/// It has no blank, since it needs nothing of its node.
const COMPILER: (&str, &[u8]) = built!("libnvidia-ptxjitcompiler.so");
const PROGRAMS: [(&str, &[u8]); 3] =
    [built!("nvidia-smi"), built!("nvidia-modprobe"), built!("nvidia-imex-ctl")];
/// These find their node as the libraries do.
const DAEMONS: [(&str, &[u8]); 3] =
    [built!("nvidia-cuda-mps-control"), built!("nvidia-cuda-mps-server"), built!("nvidia-imex")];

/// Installs version `state.installed`, in place of any other.
pub(crate) fn driver(root: &Path, state: &State) -> io::Result<()> {
    let version = &state.installed;
    let fill_in = |file| identity::fill_in(file, root, state).ok_or(io::Error::other(TOO_LONG));
    // IMEX is a package of its own, for nodes with a multi-node fabric.
    let is_installed = |(name, _): &(&str, _)| !name.contains("imex") || state.fabric.cluster != 0;
    for (name, program) in DAEMONS.into_iter().filter(is_installed) {
        tree::write(&root.join("usr/bin").join(name), &fill_in(program)?)?;
    }
    for (name, program) in PROGRAMS.into_iter().filter(is_installed) {
        tree::write(&root.join("usr/bin").join(name), program)?;
    }
    tree::write(
        &root.join(format!("usr/lib/firmware/nvidia/{version}/gsp_ga10x.bin")),
        b"simulated firmware\n",
    )?;

    let directory = format!("usr/lib/{}", Machine::NATIVE.triplet());
    let on_disk = root.join(&directory);
    let sonames = LIBRARIES.map(|(name, _)| (format!("{name}.1"), format!("/{directory}/{name}.1")));
    for ((name, library), (soname, _)) in LIBRARIES.iter().zip(&sonames) {
        let library = if *name == COMPILER.0 { library.to_vec() } else { fill_in(library)? };
        let (file, link) = (format!("{name}.{version}"), on_disk.join(soname));
        let previous = fs::read_link(&link).ok();
        tree::write(&on_disk.join(&file), &library)?;
        if let Some(previous) = previous.filter(|previous| *previous != Path::new(&file)) {
            fs::remove_file(&link)?;
            fs::remove_file(on_disk.join(previous))?;
        }
        if !link.exists() {
            symlink(&file, link)?;
        }
    }

    let mut cache = Cache::default();
    sonames.iter().for_each(|(name, path)| cache.prefer(Library::new(name, path, Machine::NATIVE)));
    tree::write(&root.join("etc/ld.so.cache"), &cache.to_bytes())
}

/// Installs the library that acts on writes to the PCI bus.
pub(crate) fn sysfs_library(root: &Path) -> io::Result<()> {
    tree::write(&root.join(crate::SYSFS_LIBRARY), built!("libgpu-sim-sysfs.so").1)
}

/// Installs Fabric Manager's client library and its config file.
pub(crate) fn fabric_manager(root: &Path, state: &State, has_partitions: bool) -> io::Result<()> {
    let library = identity::fill_in(built!("libnvfm.so").1, root, state).ok_or(io::Error::other(TOO_LONG))?;
    tree::write(&root.join(format!("usr/lib/{}/libnvfm.so.1", Machine::NATIVE.triplet())), &library)?;
    let config = format!("FABRIC_MODE={}\n", u8::from(has_partitions));
    tree::write(&root.join("usr/share/nvidia/nvswitch/fabricmanager.cfg"), config.as_bytes())
}
