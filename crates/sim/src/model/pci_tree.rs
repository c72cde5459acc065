//! The PCI bus in `/sys`, with the IOMMU groups and the device nodes of DRM and VFIO.

use super::pci::{AUDIO, Iommu, NVIDIA, VFIO};
use super::state::State;
use super::tree::{DRM_MAJOR, Item};

const MISC_MAJOR: u32 = 10;
const VFIO_GROUP_MAJOR: u32 = 240;
const VFIO_DEVICE_MAJOR: u32 = 241;
const FIRST_GROUP: u32 = 40;

pub(super) fn add_bus(add: &mut impl FnMut(&str, Item), state: &State) {
    for (index, gpu) in (0..).zip(&state.gpus) {
        (0..).zip(&gpu.pci.functions).for_each(|(function, _)| add_function(add, state, index, function));
    }
    if state.iommu == Iommu::Off {
        return;
    }
    add("sys/bus/pci/drivers_probe", Item::Text(String::new()));
    for driver in [VFIO, AUDIO].into_iter().chain(state.loaded.as_ref().map(|_| NVIDIA)) {
        ["bind", "unbind"]
            .iter()
            .for_each(|name| add(&format!("sys/bus/pci/drivers/{driver}/{name}"), Item::Text(String::new())));
    }
    add_node(add, "sys/class/misc/vfio", "vfio/vfio", MISC_MAJOR, 196);
    if state.iommu == Iommu::Iommufd {
        add_node(add, "sys/class/misc/iommu", "iommu", MISC_MAJOR, 122);
    }
}

/// Two GPUs to a root complex, and four to a NUMA node.
fn add_function(add: &mut impl FnMut(&str, Item), state: &State, index: u32, function: u32) {
    let gpu = &state.gpus[index as usize];
    let (address, root_bus) = (gpu.address_of(function as usize), gpu.bus & !7);
    let bridge = format!("{:04x}:{root_bus:02x}", gpu.domain);
    let (root, numa_node) = match &gpu.topology {
        Some((root, numa_node)) => (root.clone(), numa_node.to_string()),
        None => (format!("pci{bridge}"), (index / 4).to_string()),
    };
    let device = format!("devices/{root}/{bridge}:0{}.0/{address}", gpu.bus & 7);
    add(&format!("sys/bus/pci/devices/{address}"), Item::Link(format!("../../../{device}")));
    let (id, class) = if function == 0 { (gpu.profile.device_id, "0x030200") } else { (0x22ba, "0x040300") };
    for (name, value) in
        [("vendor", "0x10de"), ("device", &format!("{id:#06x}")), ("class", class), ("numa_node", &numa_node)]
    {
        add(&format!("sys/{device}/{name}"), Item::Text(format!("{value}\n")));
    }
    let driver = state.driver_of(index as usize, function as usize);
    if let Some(driver) = driver {
        add(&format!("sys/{device}/driver"), Item::Link(format!("../../../../bus/pci/drivers/{driver}")));
    }
    if driver == Some(NVIDIA) {
        // card0 is the board's own video output.
        for (name, minor) in [("card", index + 1), ("renderD", index + 128)] {
            add_node(
                add,
                &format!("sys/{device}/drm/{name}{minor}"),
                &format!("dri/{name}{minor}"),
                DRM_MAJOR,
                minor,
            );
        }
    }
    if state.iommu == Iommu::Off {
        return;
    }
    let group = gpu.pci.group.unwrap_or(FIRST_GROUP + index);
    add(&format!("sys/{device}/iommu_group"), Item::Link(format!("../../../../kernel/iommu_groups/{group}")));
    add(
        &format!("sys/kernel/iommu_groups/{group}/devices/{address}"),
        Item::Link(format!("../../../../{device}")),
    );
    add(
        &format!("sys/{device}/config"),
        Item::Bytes(if gpu.lost { vec![0xff; 2] } else { vec![0xde, 0x10] }),
    );
    let only = gpu.pci.functions[function as usize].driver_override.as_deref().unwrap_or("(null)");
    let bars = "0x0000200000000000 0x0000201fffffffff 0x000000000014220c";
    for number in 0..gpu.pci.virtual_functions {
        add(&format!("sys/{device}/virtfn{number}"), Item::Link(format!("../virtual-function-{number}")));
    }
    for (name, value) in [("driver_override", only), ("reset", ""), ("resource", bars)] {
        add(&format!("sys/{device}/{name}"), Item::Text(format!("{value}\n")));
    }
    if driver == Some(VFIO) {
        add_node(add, &format!("sys/class/vfio/{group}"), &format!("vfio/{group}"), VFIO_GROUP_MAJOR, group);
    }
    if driver == Some(VFIO) && state.iommu == Iommu::Iommufd {
        let number = 2 * index + function;
        let directory = format!("sys/{device}/vfio-dev/vfio{number}");
        add_node(add, &directory, &format!("vfio/devices/vfio{number}"), VFIO_DEVICE_MAJOR, number);
    }
}

fn add_node(add: &mut impl FnMut(&str, Item), directory: &str, name: &str, major: u32, minor: u32) {
    add(&format!("{directory}/dev"), Item::Text(format!("{major}:{minor}\n")));
    add(&format!("dev/{name}"), Item::Node(major, minor));
}
