//! What keeps a GPU from having two owners, and a record from losing what must be undone.

mod plans;
mod records;
mod repairs;

use nvidia::{Gpu, Inventory, Mig, PciAddress};

fn address(minor: u32) -> PciAddress {
    format!("0000:1{minor}:00.0").parse().unwrap()
}

fn gpu(minor: u32) -> Gpu {
    Gpu {
        uuid: format!("GPU-{minor}"),
        minor,
        index: minor,
        product_name: None,
        brand: None,
        architecture: None,
        compute_capability: Some((7, 0)),
        memory_bytes: None,
        addressing_mode: None,
        remap: None,
        has_fabric: false,
        module_id: None,
        unregistered: None,
        mig: Mig::default(),
        partitions: Vec::new(),
        pci_address: Some(address(minor)),
        pcie_root: None,
        numa_node: None,
        nvlink_group: None,
        nvlink_neighbours: Vec::new(),
        is_switched: false,
        drm_nodes: Vec::new(),
    }
}

fn inventory(gpus: impl IntoIterator<Item = Gpu>) -> Inventory {
    Inventory { gpus: gpus.into_iter().collect(), ..Default::default() }
}
