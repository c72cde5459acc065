//! `gpu-dra devices`. It changes nothing on the node.

use std::path::Path;

use nvidia::Inventory;
use serde_json::json;

use super::{Output, print, warn};
use crate::cli::NodeOptions;
use crate::devices::{Catalogue, Holdings};
use crate::node::{NVML_LIBRARY, Unavailable};
use crate::{Fatal, devices};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    node: NodeOptions,
    /// json gives the devices as they are published
    #[arg(short, long, default_value = "text", value_name = "FORMAT")]
    output: Output,
}

pub fn run(options: &Options) -> Result<(), Fatal> {
    let node = &options.node;
    let driver = node.search().find().map_err(Unavailable::NoDriver)?;
    let in_root = driver.source_of(NVML_LIBRARY).ok_or("the driver has no libnvidia-ml.so.1")?;
    let library = node.driver_root().join(in_root.strip_prefix(Path::new("/"))?);
    let inventory = Inventory::discover(&node.nvml(), &library, &node.kernel())
        .map_err(|e| Unavailable::Nvml(library, e))?;
    warn(&inventory.problems);
    let catalogue = Catalogue { inventory: &inventory, holdings: &Holdings::default() };
    match options.output {
        Output::Json => {
            let devices: Vec<_> =
                catalogue.present().map(|offer| devices::device(&inventory, &offer)).collect();
            print(&format!("{:#}\n", json!({"devices": devices, "problems": inventory.problems})))
        }
        Output::Text => print(&table(catalogue)),
    }
}

fn table(catalogue: Catalogue<'_>) -> String {
    let mut rows = vec![["DEVICE", "PRODUCT", "MEMORY", "PCI ADDRESS", "UUID"].map(String::from)];
    rows.extend(catalogue.present().map(|offer| {
        let memory =
            offer.shape().map(|(profile, _)| profile.resources.memory_mib << 20).or(offer.gpu.memory_bytes);
        let cells = [
            Some(offer.name()),
            offer.profile_name().or(offer.gpu.product_name.clone()),
            memory.map(|bytes| kubelet_plugin::binary_quantity(bytes).0),
            offer.gpu.pci_address.map(|address| address.to_string()),
            offer.uuid().map(String::from),
        ];
        cells.map(|cell| cell.unwrap_or("-".into()))
    }));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let line = |row: &[String; 5]| -> String {
        (0..).zip(row).map(|(at, cell)| format!("{cell:0$}  ", width(at))).collect()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}
