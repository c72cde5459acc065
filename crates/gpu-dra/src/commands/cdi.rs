//! `gpu-dra cdi generate`: the plugin's edits, under the names that Podman and Docker users know.

use std::path::{Path, PathBuf};

use cdi::{ContainerEdits, Device, Format, Spec, SpecDir};

use super::{print, warn};
use crate::cli::{NodeOptions, absolute};
use crate::node::{Node, Scanner};
use crate::specs::edits;
use crate::{Fatal, devices};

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
    let look = Scanner::new(&options.node, &options.volume_root)?.look();
    warn(&look.warnings);
    let spec = spec(&look.node?).ok_or("there is no GPU to write a spec for")?;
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

/// Each GPU by its index and by its UUID, and `all`.
fn spec(node: &Node) -> Option<Spec> {
    let (mut devices, mut all) = (Vec::new(), ContainerEdits::default());
    for gpu in devices::whole_gpus(&node.inventory) {
        let edits = edits::gpu(node, gpu);
        all.device_nodes.extend(edits.device_nodes.iter().cloned());
        devices.extend([Device::new(gpu.index.to_string(), edits.clone()), Device::new(&gpu.uuid, edits)]);
    }
    devices.push(Device::new("all", all));
    (devices.len() > 1).then(|| Spec::new(KIND, edits::driver(node), devices))
}
