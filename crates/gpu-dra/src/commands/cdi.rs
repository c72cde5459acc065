//! `gpu-dra cdi generate`: the plugin's edits, under the names that Podman and Docker users know.

use std::path::{Path, PathBuf};

use cdi::{ContainerEdits, Device, Format, Spec, SpecDir};

use super::{print, warn};
use crate::Fatal;
use crate::cli::{NodeOptions, absolute};
use crate::devices::Use;
use crate::node::{NodeSnapshot, Scanner};
use crate::specs::edits;

const KIND: &str = "nvidia.com/gpu";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    node: NodeOptions,
    /// Where the library volume and the hook go
    #[arg(long, default_value = "/var/lib/gpu-dra/standalone", value_name = "DIR", value_parser = absolute)]
    volume_root: PathBuf,
    /// The spec file, ending in .json or .yaml, such as /var/run/cdi/nvidia.json [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// For standard output: json or yaml
    #[arg(long, default_value = "json", value_name = "FORMAT", conflicts_with = "output")]
    cdi_format: Format,
}

pub fn generate(options: &Options) -> Result<(), Fatal> {
    let destination = options.output.as_deref().map(destination).transpose()?;
    let scan = Scanner::new(&options.node, &options.volume_root, options.node.nvml())?.scan();
    warn(&scan.warnings);
    let node = scan.node?;
    node.check_has_cuda()?;
    let spec = spec(&node)?;
    match destination {
        Some((directory, name)) => Ok(directory.write(name, &spec).map(drop)?),
        None => print(&spec.render(options.cdi_format)?),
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

/// Each GPU as `0` and each partition as `0:1`, each also by its UUID, and `all`.
fn spec(node: &NodeSnapshot) -> Result<Spec, &'static str> {
    let (mut devices, mut all) = (Vec::new(), ContainerEdits::default());
    for gpu in &node.inventory.gpus {
        for (position, offer) in node.catalogue().allocatable(gpu, Use::AsItIs).iter().enumerate() {
            let edits = edits::device(node, offer)?;
            let new_nodes: Vec<_> =
                edits.device_nodes.iter().filter(|new| !all.device_nodes.contains(new)).cloned().collect();
            all.device_nodes.extend(new_nodes);
            let number =
                if gpu.mig.enabled { format!("{}:{position}", gpu.index) } else { gpu.index.to_string() };
            devices.extend(
                [&number, offer.uuid().unwrap_or_default()].map(|name| Device::new(name, edits.clone())),
            );
        }
    }
    if devices.is_empty() {
        return Err("there is no GPU to write a spec for");
    }
    devices.push(Device::new("all", all));
    Ok(Spec::new(KIND, edits::driver(node), devices))
}
