//! `gpu-dra devices`: lists the node's devices, and changes nothing on the node.

mod tree;
mod view;

use node::Unavailable;
use nvidia::Inventory;
use output::Fatal;
use output::{Output, print, warn};

use self::view::NodeView;
use super::local::{Installation, Local};
use output::text::{self, printable};

pub fn run(installation: &Installation, output: Output) -> Result<(), Fatal> {
    let local = Local::open(installation)?;
    let inventory = inventory(&local)?;
    let view = NodeView::new(&local, &inventory);
    warn(view.problems.iter().map(|problem| printable(problem)));
    match output {
        Output::Json => print(&text::json(&view)?),
        Output::Text => print(&tree::draw(&view)),
    }
}

/// Returns an empty inventory during maintenance or if VFIO has every GPU, when the driver may be absent.
fn inventory(local: &Local<'_>) -> Result<Inventory, Fatal> {
    if local.host.kernel().has_only_gpus_for_vms() {
        return Ok(Inventory::default());
    }
    let driver = local.host.search().find();
    let volume = local.volume(driver.as_ref().ok());
    let library = local.library(volume.as_ref(), driver.as_ref().ok());
    match library.and_then(|library| local.gpus(&library)) {
        Some(gpus) => Ok(gpus?.inventory),
        None if local.overrides.maintenance.is_some() => Ok(Inventory::default()),
        None => Err(driver.map_or_else(
            |not_found| Unavailable::NoDriver(not_found).into(),
            |_| "the driver has no libnvidia-ml.so.1".into(),
        )),
    }
}
