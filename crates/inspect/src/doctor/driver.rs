//! The kernel module, the driver's files and its device nodes.

use driver_volume::{Driver, NotFound, Volume};
use node::{DeviceNodes, Unavailable, number_of};
use nvidia::Inventory;

use super::finding::{Finding, failed, note, ok, or_ok, unchecked};
use crate::local::Local;

const CUDA: &str = "lib64/libcuda.so.1";

pub fn files(
    local: &Local<'_>,
    found: &Result<Driver, Box<NotFound>>,
    saved: Option<&Volume>,
) -> Vec<Finding> {
    let loaded = local.host.kernel().module_version();
    let driver = match (found, &loaded) {
        (_, None) if local.overrides.maintenance.is_some() => {
            return vec![note("no kernel module is loaded, as may be during maintenance")];
        }
        (Ok(driver), _) => driver,
        (Err(not_found), _) if let Some(host) = not_found.unsupported => {
            return vec![failed(
                host,
                "keep the plugin off this node, with the Helm value kubeletPlugin.nodeSelector",
            )];
        }
        (Err(not_found), _) => return vec![without_files(not_found, saved)],
    };
    let version = driver.version();
    let module = match loaded {
        Some(_) => ok(format!("the kernel module and the files are both {version}")),
        None => failed(
            format!("the files of {version} are installed, but no kernel module is loaded"),
            "run `modprobe nvidia` on the host; if that fails, `dmesg` says why",
        ),
    };
    let has_cuda = driver.source_of(CUDA).is_some()
        || saved.is_some_and(|volume| volume.manifest().items.contains_key(CUDA));
    let cuda = (!has_cuda).then(|| {
        failed("the driver has no libcuda", format!("install the package that has libcuda.so.{version}"))
    });
    [module].into_iter().chain(cuda).chain(driver.missing().iter().map(note)).collect()
}

fn without_files(not_found: &NotFound, saved: Option<&Volume>) -> Finding {
    let Some((loaded, installed)) = not_found.wanted.as_ref().zip(not_found.other_version.as_ref()) else {
        return match saved {
            Some(_) => note("the driver's files are gone from the host, so the plugin serves its saved copy"),
            None => failed(
                not_found,
                "install the NVIDIA driver; if it is elsewhere, set --nvidia-driver-root (Helm: nvidiaDriverRoot) or \
                 --driver-search-path",
            ),
        };
    };
    let mismatch = format!("the kernel module is {loaded}, but the files are {installed}");
    match saved {
        Some(_) => note(format!("{mismatch}; the plugin serves its saved copy until the module is reloaded")),
        None => failed(mismatch, format!("reboot or reload the module, or install the files of {loaded}")),
    }
}

pub fn device_nodes(
    local: &Local<'_>,
    driver: Option<&Driver>,
    inventory: Option<&Inventory>,
) -> Vec<Finding> {
    let (kernel, (dev, _)) = (local.host.kernel(), local.host.dev_directory());
    let will_be_loaded = local.used_store.is_none()
        && driver.is_some_and(|driver| driver.host_program("nvidia-modprobe").is_some());
    let nodes = match DeviceNodes::find(&kernel.majors(), &dev) {
        Ok(nodes) => nodes,
        Err(_) if kernel.module_version().is_none() => return vec![unchecked("no kernel module is loaded")],
        Err(Unavailable::NoUvm(_)) if will_be_loaded || local.overrides.maintenance.is_some() => {
            return vec![note("nvidia-uvm is not loaded; the plugin loads it before it publishes GPUs")];
        }
        Err(Unavailable::NoUvm(_)) => {
            let fix = "run `modprobe nvidia-uvm` on the host, now and at each boot";
            return vec![failed("CUDA needs the nvidia-uvm module, which is not loaded", fix)];
        }
        Err(error) => {
            return vec![failed(error, "point --proc-root at the host's /proc, or set --nvidia-dev-root")];
        }
    };
    let gpus = inventory.iter().flat_map(|inventory| &inventory.gpus).map(|gpu| nodes.parent(gpu));
    let all: Vec<_> = nodes.control.iter().cloned().chain(gpus).collect();
    let wrong = all.iter().filter(|node| number_of(&dev.join(&node.name)) != Some(node.number));
    let wrong: Vec<_> = wrong.map(|node| node.name.as_str()).collect();
    let finding = (!wrong.is_empty()).then(|| {
        note(format!(
            "absent or stale in {}: {}. Only pods in a user namespace need the host's nodes",
            dev.display(),
            wrong.join(", ")
        ))
    });
    or_ok(finding, format!("nvidia-uvm is loaded, and {} nodes have the kernel's numbers", all.len()))
}
