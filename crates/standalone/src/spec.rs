//! `gpu-dra cdi generate`: writes the plugin's container edits under the device names that Podman and Docker users
//! know.

use std::path::Path;

use cdi::{ContainerEdits, Device, Format, Spec, SpecDir};
use model::devices::Use;
use node::specs::edits;
use node::{Host, NodeSnapshot, Scanner};
use output::Fatal;
use output::{print, warn};

const KIND: &str = "nvidia.com/gpu";

/// Writes the spec to `output`, or else prints it in `format`.
pub fn generate(host: &Host, volume_root: &Path, output: Option<&Path>, format: Format) -> Result<(), Fatal> {
    let destination = output.map(destination).transpose()?;
    let scan = Scanner::new(host, volume_root, host.nvml())?.scan();
    warn(&scan.warnings);
    let node = scan.node?;
    node.check_has_cuda()?;
    let spec = spec(&node)?;
    match destination {
        Some((directory, name)) => Ok(directory.write(name, &spec).map(drop)?),
        None => print(&spec.render(format)?),
    }
}

fn destination(path: &Path) -> Result<(SpecDir, &str), String> {
    let parts = || {
        let format = path.extension()?.to_str()?.parse().ok()?;
        Some((SpecDir::new(Path::new(".").join(path.parent()?), format), path.file_stem()?.to_str()?))
    };
    parts()
        .ok_or_else(|| format!("{} must end in .json or .yaml: runtimes read no other files", path.display()))
}

/// Builds a spec with each GPU as `0` and each partition as `0:1`, each of them also by its UUID, and the device `all`.
fn spec(node: &NodeSnapshot) -> Result<Spec, &'static str> {
    let (mut devices, mut all) = (Vec::new(), ContainerEdits::default());
    for gpu in &node.inventory.gpus {
        for (position, device) in node.catalogue().allocatable(gpu, Use::CurrentLayout).iter().enumerate() {
            let edits = edits::device(node, device)?;
            let new_nodes: Vec<_> =
                edits.device_nodes.iter().filter(|new| !all.device_nodes.contains(new)).cloned().collect();
            all.device_nodes.extend(new_nodes);
            let number =
                if gpu.mig.enabled { format!("{}:{position}", gpu.index) } else { gpu.index.to_string() };
            devices.extend(
                [&number, device.uuid().unwrap_or_default()].map(|name| Device::new(name, edits.clone())),
            );
        }
    }
    if devices.is_empty() {
        return Err("there is no GPU to write a spec for");
    }
    devices.push(Device::new("all", all));
    Ok(Spec::new(KIND, edits::driver(node), devices))
}
