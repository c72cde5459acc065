//! The node's `/proc`, `/sys` and `/dev`, as functions of its state.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_int};
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::events::KERNEL_LOG;
use super::imex::IMEX_CAPABILITY;
use super::mig;
use super::state::{Gpu, State};

const GPU_MAJOR: u32 = 195;
pub(super) const DRM_MAJOR: u32 = 226;
const FIRST_EXTRA_MAJOR: u32 = 500;
const UVM_MAJOR: u32 = 509;
const CAPABILITY_MAJOR: u32 = 510;
const CHANNEL_MAJOR: u32 = 511;

/// Where the nodes of IMEX channels belong.
pub const CHANNEL_NODES: &str = "dev/nvidia-caps-imex-channels";

pub(super) enum Item {
    Text(String),
    Bytes(Vec<u8>),
    Link(String),
    Node(u32, u32),
}

/// By path below the root.
type Items = BTreeMap<PathBuf, Item>;

/// Makes the three trees say what `state` does. What is right already is not touched.
pub fn publish(root: &Path, state: &State) -> io::Result<()> {
    let mut items = Items::new();
    let mut add = |path: &str, item| drop(items.insert(path.into(), item));
    add("proc/sys/kernel/random/boot_id", Item::Text(format!("{}\n", state.boot_id)));
    add("proc/devices", Item::Text(devices(state)));
    super::pci_tree::add_bus(&mut add, state);
    if let Some(version) = &state.loaded {
        add_module(&mut add, state, version);
    }

    for top in ["proc/driver", "dev", "sys"] {
        fs::create_dir_all(root.join(top))?;
        prune(root, Path::new(top), &items)?;
    }
    fs::File::options().create(true).append(true).open(root.join(KERNEL_LOG))?;
    items.iter().try_for_each(|(path, item)| create(&root.join(path), item))
}

/// Like [`publish`], for the capability files of one GPU's partitions.
pub fn publish_capabilities(root: &Path, gpu: &Gpu) -> io::Result<()> {
    let (mut items, directory) = (Items::new(), capability_directory(gpu));
    add_capabilities(&mut |path, item| drop(items.insert(path.into(), item)), gpu);
    if root.join(&directory).exists() {
        prune(root, directory.as_ref(), &items)?;
    }
    items.iter().try_for_each(|(path, item)| create(&root.join(path), item))
}

fn capability_directory(gpu: &Gpu) -> String {
    format!("proc/driver/nvidia/capabilities/gpu{}", gpu.minor)
}

fn devices(state: &State) -> String {
    let mut text = "Character devices:\n  1 mem\n  5 /dev/tty\n 10 misc\n".to_owned();
    if state.loaded.is_some() {
        text.extend(["nvidia", "nvidia-modeset", "nvidiactl"].map(|name| format!("{GPU_MAJOR} {name}\n")));
        text += &format!("{DRM_MAJOR} drm\n");
        text.extend(state.uvm_loaded.then(|| format!("{UVM_MAJOR} nvidia-uvm\n")));
        text += &format!("{CAPABILITY_MAJOR} nvidia-caps\n");
        text.extend(
            (state.fabric.channels > 0).then(|| format!("{CHANNEL_MAJOR} nvidia-caps-imex-channels\n")),
        );
        text.extend(
            (FIRST_EXTRA_MAJOR..).zip(&state.extra_modules).map(|(major, name)| format!("{major} {name}\n")),
        );
    }
    text + "\nBlock devices:\n259 blkext\n"
}

fn add_module(add: &mut impl FnMut(&str, Item), state: &State, version: &str) {
    let machine = std::env::consts::ARCH;
    let banner = format!(
        "NVRM version: NVIDIA UNIX Open Kernel Module for {machine}  {version}  Release Build  (gpu-sim)\n"
    );
    add("proc/driver/nvidia/version", Item::Text(banner));
    add("sys/module/nvidia/initstate", Item::Text("live\n".into()));
    let params = format!(
        "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n\
         ImexChannelCount: {}\nRegistryDwords: \"\"\n",
        state.fabric.channels
    );
    add("proc/driver/nvidia/params", Item::Text(params));
    if state.fabric.channels > 0 {
        let text = format!("DeviceFileMinor: {IMEX_CAPABILITY}\nDeviceFileMode: 256\nDeviceFileModify: 1\n");
        add("proc/driver/nvidia/capabilities/fabric-imex-mgmt", Item::Text(text));
    }
    if state.fabric_manager.is_some() {
        add(
            "proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information",
            Item::Text("Physical location ID: 0\n".into()),
        );
    }
    add("dev/nvidiactl", Item::Node(GPU_MAJOR, 255));
    add("dev/nvidia-modeset", Item::Node(GPU_MAJOR, 254));
    if state.uvm_loaded {
        add("dev/nvidia-uvm", Item::Node(UVM_MAJOR, 0));
        add("dev/nvidia-uvm-tools", Item::Node(UVM_MAJOR, 1));
    }
    for gpu in state.gpus.iter().filter(|gpu| gpu.is_listed()) {
        let (address, Gpu { uuid, minor, .. }) = (gpu.address(), gpu);
        let information = format!(
            "Model: \t\t {}\nGPU UUID: \t {uuid}\nBus Type: \t PCIe\nBus Location: \t {address}\n\
             Device Minor: \t {minor}\nGPU Excluded:\t No\n",
            gpu.profile.product
        );
        add(&format!("proc/driver/nvidia/gpus/{address}/information"), Item::Text(information));
        add(&format!("dev/nvidia{minor}"), Item::Node(GPU_MAJOR, *minor));
        add_capabilities(add, gpu);
    }
}

/// As with the real driver, nothing makes their nodes in `/dev`.
fn add_capabilities(add: &mut impl FnMut(&str, Item), gpu: &Gpu) {
    let instances = gpu.mig.instances.keys().map(|id| (*id, None));
    for (instance, compute) in
        instances.chain(gpu.mig.devices().map(|(instance, compute)| (instance, Some(compute))))
    {
        let below = compute.map(|id| format!("ci{id}/")).unwrap_or_default();
        let minor = mig::capability_minor(gpu.minor, instance, compute);
        add(
            &format!("{}/mig/gi{instance}/{below}access", capability_directory(gpu)),
            Item::Text(format!("DeviceFileMinor: {minor}\nDeviceFileMode: 292\nDeviceFileModify: 1\n")),
        );
    }
}

/// Removes what is below `directory` and leads to no item.
fn prune(root: &Path, directory: &Path, items: &Items) -> io::Result<()> {
    for entry in fs::read_dir(root.join(directory))? {
        let entry = entry?;
        let path = directory.join(entry.file_name());
        let is_wanted = items.range(path.clone()..).next().is_some_and(|(item, _)| item.starts_with(&path));
        match (is_wanted, entry.file_type()?.is_dir()) {
            (true, true) => prune(root, &path, items)?,
            (true, false) => {}
            // User space makes these, and they last until the next boot.
            (false, true) if path == Path::new(CHANNEL_NODES) => {}
            (false, false) if path == Path::new(KERNEL_LOG) => {}
            (false, true) => fs::remove_dir_all(entry.path())?,
            (false, false) => fs::remove_file(entry.path())?,
        }
    }
    Ok(())
}

fn create(path: &Path, item: &Item) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    match item {
        Item::Text(text) => write(path, text.as_bytes()),
        Item::Bytes(bytes) => write(path, bytes),
        Item::Link(target) if fs::read_link(path).is_ok_and(|old| old != Path::new(target)) => {
            fs::remove_file(path).and_then(|()| symlink(target, path))
        }
        _ if path.symlink_metadata().is_ok() => Ok(()),
        Item::Link(target) => symlink(target, path),
        Item::Node(major, minor) => {
            // Only root may make nodes. For anyone else an empty file stands in.
            make_node(path, *major, *minor).or_else(|_| fs::write(path, ""))?;
            fs::set_permissions(path, Permissions::from_mode(0o666))
        }
    }
}

/// Replaces a file atomically, unless it has this content already.
pub fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|current| current == content) {
        return Ok(());
    }
    let staged = path.with_file_name(".gpu-sim.new");
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    fs::write(&staged, content)?;
    if content.starts_with(b"\x7fELF") {
        fs::set_permissions(&staged, Permissions::from_mode(0o755))?;
    }
    fs::rename(staged, path)
}

#[allow(unsafe_code)]
fn make_node(path: &Path, major: u32, minor: u32) -> io::Result<()> {
    const CHARACTER_DEVICE: u32 = 0o020_000;
    unsafe extern "C" {
        fn mknod(path: *const c_char, mode: u32, device: u64) -> c_int;
    }
    let device = u64::from(major << 8 | minor & 0xff | (minor & !0xff) << 12);
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string that outlives the call.
    let status = unsafe { mknod(path.as_ptr(), CHARACTER_DEVICE, device) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
