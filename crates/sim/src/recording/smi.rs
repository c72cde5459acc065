//! The output of `nvidia-smi -q -x`. Its elements come and go with the driver's version.

use std::collections::BTreeMap;

use roxmltree::{Document, Node, ParsingOptions};

use super::{common, models};
use crate::model::profile::{Profile, RECORDED};
use crate::model::shapes::Shape;
use crate::model::sharing::COMPUTE_MODES;
use crate::{Gpu, Nvlink, Phase, State};

const UNKNOWN_ARCHITECTURE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Element<'a>(Node<'a, 'a>);

impl<'a> Element<'a> {
    fn all(self, name: &'a str) -> impl Iterator<Item = Self> {
        self.0.children().filter(move |child| child.tag_name().name().eq_ignore_ascii_case(name)).map(Self)
    }

    fn find(self, path: &'a str) -> Option<Self> {
        path.split('/').try_fold(self, |parent, name| parent.all(name).next())
    }

    /// Empty if there is no such element.
    fn text(self, path: &'a str) -> &'a str {
        self.find(path).and_then(|element| element.0.text()).unwrap_or_default().trim()
    }

    fn is(self, path: &'a str, word: &str) -> bool {
        self.text(path).eq_ignore_ascii_case(word)
    }

    /// Which of the words it is.
    fn place(self, path: &'a str, words: &[&str]) -> Option<u32> {
        (0..).zip(words).find(|(_, word)| !word.is_empty() && self.is(path, word)).map(|(place, _)| place)
    }

    /// Without its unit.
    fn number(self, path: &'a str) -> Result<u32, String> {
        let text = self.text(path);
        let number = text.split_whitespace().next().and_then(|word| word.parse().ok());
        number.ok_or_else(|| format!("its {path} is {text:.40?}, and must be a number"))
    }
}

pub(super) fn parse(text: &str, id: String) -> Result<State, String> {
    let document =
        Document::parse_with_options(text, ParsingOptions { allow_dtd: true, ..Default::default() });
    let document = document.map_err(|cause| format!("it is not whole XML: {cause}"))?;
    let log = Element(document.root_element());
    let elements = Vec::from_iter(log.all("gpu"));
    if elements.is_empty() {
        return Err("it has no <gpu>; give all of the output of `nvidia-smi -q -x`".into());
    }
    common::check_count(elements.len())?;

    let version = common::driver_version(log.text("driver_version"))
        .map_err(|cause| format!("driver_version: {cause}"))?;
    let mut state = State::new(id, version, RECORDED);
    for (index, element) in (0..).zip(&elements) {
        state.gpus.push(gpu(*element, index).map_err(|cause| format!("GPU {index}: {cause}"))?);
    }
    common::set_fabric(&mut state, &Vec::from_iter(elements.iter().copied().map(fabric)));
    // The output has no links. Cards on a fabric, and SXM ones, are sold with them.
    let has_links = state.fabric.phase != Phase::Absent
        || state.gpus.iter().all(|gpu| gpu.profile.product.contains("SXM"));
    state.nvlink = if has_links { Nvlink::All } else { Nvlink::None };
    Ok(state)
}

fn gpu(element: Element<'_>, index: u32) -> Result<Gpu, String> {
    let (product, memory_mib) = (element.text("product_name"), element.number("fb_memory_usage/total")?);
    let architecture =
        element.place("product_architecture", &models::ARCHITECTURES).unwrap_or(UNKNOWN_ARCHITECTURE);
    let mode = |path| element.place(path, &["Disabled", "Enabled"]).map(|mode| mode == 1);
    let in_mig_mode = mode("mig_mode/current_mig");
    let virtualization = ["None", "Pass-Through", "VGPU", "Host VGPU", "Host VSGA"];
    let profile = Profile {
        name: RECORDED,
        product: String::from(product).leak(),
        architecture,
        compute_capability: models::compute_capability(architecture, product),
        memory_mib: memory_mib.into(),
        device_id: u32::from_str_radix(element.text("pci/pci_device_id"), 16).unwrap_or(0) >> 16,
        addressing_mode: element.place("addressing_mode", &["None", "HMM", "ATS"]),
        brand: element.place("product_brand", &models::BRANDS).unwrap_or(0),
        virtualization_mode: element
            .place("gpu_virtualization_mode/virtualization_mode", &virtualization)
            .unwrap_or(0),
        shapes: if in_mig_mode.is_some() { models::shapes(architecture, product, memory_mib) } else { &[] },
    };
    // Windows has no minors.
    let minor = if element.is("minor_number", "N/A") { index } else { element.number("minor_number")? };
    let mut gpu = common::gpu(&profile, element.text("uuid"), minor, element.text("pci/pci_bus_id"))?;
    gpu.settings.compute_mode = element.place("compute_mode", &COMPUTE_MODES).unwrap_or(0);
    gpu.remap_pending = element.is("remapped_rows/remapped_row_pending", "Yes");
    gpu.remap_failed = element.is("remapped_rows/remapped_row_failure", "Yes");
    gpu.mig.enabled = in_mig_mode.unwrap_or(false);
    gpu.mig.pending = mode("mig_mode/pending_mig").unwrap_or(gpu.mig.enabled);
    add_partitions(&mut gpu, element)?;
    Ok(gpu)
}

/// The output names neither a partition's profile nor its placement. Its size and its ID give them away.
fn add_partitions(gpu: &mut Gpu, element: Element<'_>) -> Result<(), String> {
    let mut instances = BTreeMap::<u32, (u32, Vec<(u32, u32)>)>::new();
    for device in element.find("mig_devices").into_iter().flat_map(|list| list.all("mig_device")) {
        let (memory_mib, computes) = instances.entry(device.number("gpu_instance_id")?).or_default();
        *memory_mib = device.number("fb_memory_usage/total")?;
        let multiprocessors = device.number("device_attributes/shared/multiprocessor_count")?;
        computes.push((device.number("compute_instance_id")?, multiprocessors.min(u16::MAX.into())));
    }
    for (id, (memory_mib, computes)) in instances {
        let misfit =
            || format!("its GPU instance {id}, of {memory_mib} MiB, fits no MIG profile or placement");
        let (shapes, used) =
            (gpu.profile.shapes, computes.iter().map(|(_, count)| u64::from(*count)).sum::<u64>());
        let distance = |shape: &&Shape| {
            (shape.memory_mib.abs_diff(memory_mib.into()), used.abs_diff(shape.engines[0].into()))
        };
        let (shape, whole) = shapes.iter().min_by_key(distance).zip(shapes.last()).ok_or_else(misfit)?;
        let slices = |count: u32| match computes.len() {
            1 if count * 4 > shape.engines[0] * 3 || shape.slices() == 1 => shape.slices(),
            _ => {
                ((count * shape.slices() + shape.engines[0] / 2) / shape.engines[0]).clamp(1, shape.slices())
            }
        };
        let computes = Vec::from_iter(computes.iter().map(|(id, count)| (*id, slices(*count))));
        let usual = id.saturating_sub(whole.size / shape.size - 1).saturating_mul(shape.size);
        let mut starts = [usual].into_iter().chain(shape.starts.iter().rev().copied());
        starts.find(|start| common::add_instance(gpu, id, shape, *start, &computes)).ok_or_else(misfit)?;
    }
    Ok(())
}

fn fabric(gpu: Element<'_>) -> (Phase, u128, u32) {
    let phase = match gpu.place("fabric/state", &["Completed", "In Progress", "Not Started"]) {
        None => Phase::Absent,
        Some(0) if gpu.is("fabric/status", "Success") => Phase::Ready,
        Some(0) => Phase::Broken,
        Some(_) => Phase::Starting,
    };
    let cluster = u128::from_str_radix(&gpu.text("fabric/clusterUuid").replace('-', ""), 16).unwrap_or(0);
    (phase, cluster, gpu.number("fabric/cliqueId").unwrap_or(0))
}
