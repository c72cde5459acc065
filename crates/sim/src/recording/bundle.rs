//! The file that `gpu-dra doctor --bundle` writes. NVML's answers become the hardware, and its failures and
//! its slow answers become faults.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::common;
use crate::model::profile::{Profile, RECORDED};
use crate::model::shapes::Shape;
use crate::model::state::unversioned;
use crate::{Effect, Fault, Gpu, Nvlink, Phase, State};

const FORMAT: u32 = 1;
/// A quicker answer is not worth a fault.
const SLOW_MILLISECONDS: u32 = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Bundle {
    bundle_format: u32,
    #[serde(default)]
    driver: Driver,
    #[serde(default)]
    nvml: Vec<Exchange>,
    #[serde(default)]
    kernel: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
struct Driver {
    installed: Option<String>,
    loaded: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Question {
    Start,
    Describe,
    Fabric,
    Links,
    Linked,
}

#[derive(Deserialize)]
struct Exchange {
    question: Question,
    gpu: Option<usize>,
    milliseconds: u32,
    #[serde(default)]
    answer: Value,
    error: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Facts {
    uuid: Option<String>,
    minor: Option<u32>,
    bus_id: Option<String>,
    name: Option<String>,
    brand: Option<u32>,
    architecture: Option<u32>,
    compute_capability: Option<(i32, i32)>,
    memory_bytes: Option<u64>,
    addressing_mode: Option<u32>,
    virtualization_mode: Option<u32>,
    remap: Option<String>,
    mig: Mig,
    failed_queries: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Mig {
    supported: bool,
    enabled: bool,
    pending: bool,
    profiles: Vec<MigProfile>,
    instances: Vec<Instance>,
}

#[derive(Deserialize)]
struct MigProfile {
    name: String,
    index: u32,
    id: u32,
    max_count: u32,
    resources: Resources,
    placements: Vec<Placement>,
}

#[derive(Deserialize)]
struct Resources {
    memory_mib: u32,
    engines: [u16; 6],
}

#[derive(Deserialize)]
struct Placement {
    start: u32,
    size: u32,
}

#[derive(Deserialize)]
struct Instance {
    id: u32,
    profile_id: u32,
    placement: Placement,
    computes: Vec<Compute>,
}

#[derive(Deserialize)]
struct Compute {
    id: u32,
    slices: u32,
}

#[derive(Deserialize)]
struct FabricFacts {
    state: u8,
    status: u32,
    cluster: [u8; 16],
    clique: u32,
}

pub(super) fn parse(text: &str, id: String) -> Result<State, String> {
    let bundle: Bundle =
        serde_json::from_str(text).map_err(|cause| format!("it is not a whole bundle: {cause}"))?;
    if bundle.bundle_format != FORMAT {
        return Err(format!(
            "its format is {}, and this gpu-sim reads {FORMAT}; use a later one",
            bundle.bundle_format
        ));
    }
    let Driver { installed, loaded } = &bundle.driver;
    let installed = installed.as_ref().or(loaded.as_ref()).ok_or("its node has no driver to simulate")?;
    let mut state = State::new(id, common::driver_version(installed)?, RECORDED);
    state.loaded = loaded.as_deref().map(common::driver_version).transpose()?;
    let has_major = |name: &str| bundle.file("proc/devices").split_whitespace().any(|word| word == name);
    state.uvm_loaded = has_major("nvidia-uvm");
    state.extra_modules =
        ["gdrdrv", "nvidia-fs"].into_iter().filter(|name| has_major(name)).map(String::from).collect();
    let channels = field(bundle.file("proc/driver/nvidia/params"), "ImexChannelCount")
        .and_then(|count| count.parse().ok());
    state.fabric.channels = if has_major("nvidia-caps-imex-channels") { channels.unwrap_or(2048) } else { 0 };

    let described =
        Vec::from_iter(bundle.nvml.iter().filter(|exchange| exchange.question == Question::Describe));
    common::check_count(described.len())?;
    let (mut fabrics, all_facts) = (Vec::new(), described.iter().map(|exchange| exchange.read::<Facts>()));
    let all_facts: Vec<_> = all_facts.collect::<Result<_, _>>()?;
    let mut unnamed = bundle.unnamed_addresses(&all_facts);
    for (index, facts) in all_facts.into_iter().enumerate() {
        state.faults.extend(facts.iter().flat_map(|facts| faults_in(facts, index)));
        let gpu = bundle.gpu(facts.unwrap_or_default(), &mut unnamed);
        state.gpus.push(gpu.map_err(|cause| format!("GPU {index}: {cause}"))?);
        fabrics.push(bundle.fabric(index)?);
    }
    // NVML did not start, or was not asked about these.
    for address in unnamed {
        let gpu = bundle.gpu(Facts::default(), &mut [address.clone()].into_iter());
        state.gpus.push(gpu.map_err(|cause| format!("GPU {address:.40}: {cause}"))?);
        common::check_count(state.gpus.len())?;
    }
    common::set_fabric(&mut state, &fabrics);
    let has = |key: &str| {
        bundle
            .nvml
            .iter()
            .any(|exchange| exchange.question == Question::Links && exchange.answer[key] == true)
    };
    let links = bundle.nvml.iter().filter(|exchange| exchange.question == Question::Linked);
    state.nvlink = match has("any_active") {
        true if has("switched") || links.into_iter().all(|exchange| exchange.answer == true) => Nvlink::All,
        true => Nvlink::Pairs,
        false => Nvlink::None,
    };
    bundle.nvml.iter().for_each(|exchange| exchange.replay(&mut state));
    Ok(state)
}

impl Bundle {
    fn file(&self, path: &str) -> &str {
        self.kernel.get(path).map_or("", String::as_str)
    }

    /// The GPUs that only `/proc` names. NVML lists GPUs by address too.
    fn unnamed_addresses(&self, all: &[Option<Facts>]) -> impl Iterator<Item = String> + use<> {
        let named =
            Vec::from_iter(all.iter().flatten().flat_map(|facts| &facts.bus_id).map(|id| id.to_lowercase()));
        let bound = self
            .kernel
            .keys()
            .filter_map(|path| path.strip_prefix("proc/driver/nvidia/gpus/")?.strip_suffix("/information"));
        Vec::from_iter(
            bound.filter(|address| !named.iter().any(|id| id.ends_with(address))).map(String::from),
        )
        .into_iter()
    }

    fn gpu(&self, facts: Facts, unnamed: &mut impl Iterator<Item = String>) -> Result<Gpu, String> {
        let bus_id = facts
            .bus_id
            .or_else(|| unnamed.next())
            .ok_or("the bundle has no PCI address for it")?
            .to_lowercase();
        let address = bus_id.get(bus_id.len().saturating_sub("0000:00:00.0".len())..).unwrap_or_default();
        let in_proc = |key| field(self.file(&format!("proc/driver/nvidia/gpus/{address}/information")), key);
        let in_sys = |name: &str| self.file(&format!("sys/bus/pci/devices/{address}/{name}"));
        let (architecture, product) =
            (facts.architecture.unwrap_or(0), facts.name.as_deref().or(in_proc("Model")).unwrap_or_default());
        let memory_mib = u32::try_from(facts.memory_bytes.unwrap_or(0) >> 20).unwrap_or(u32::MAX);
        let profile = Profile {
            name: RECORDED,
            product: String::from(product).leak(),
            architecture,
            compute_capability: facts.compute_capability.unwrap_or_default(),
            memory_mib: memory_mib.into(),
            device_id: u16::from_str_radix(in_sys("device").trim_start_matches("0x"), 16).unwrap_or(0).into(),
            addressing_mode: facts.addressing_mode,
            brand: facts.brand.unwrap_or(0),
            virtualization_mode: facts.virtualization_mode.unwrap_or(0),
            shapes: match &facts.mig.profiles[..] {
                // Older cards tell them only in MIG mode.
                [] if facts.mig.supported => super::models::shapes(architecture, product, memory_mib),
                told => told.iter().map(shape).collect::<Result<Vec<_>, _>>()?.leak(),
            },
        };
        let minor = facts
            .minor
            .or(in_proc("Device Minor").and_then(|minor| minor.parse().ok()))
            .ok_or("it has no minor")?;
        let uuid = facts.uuid.as_deref().or(in_proc("GPU UUID")).unwrap_or_default();
        let mut gpu = common::gpu(&profile, uuid, minor, &bus_id)?;

        let is_root = |name: &&str| {
            name.starts_with("pci") && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b':')
        };
        let root = self.file(&format!("sys/bus/pci/devices/{address}")).split('/').find(is_root);
        gpu.topology = root.map(String::from).zip(in_sys("numa_node").parse().ok());
        (gpu.remap_pending, gpu.remap_failed) =
            (facts.remap.as_deref() == Some("Pending"), facts.remap.as_deref() == Some("Failed"));
        (gpu.mig.enabled, gpu.mig.pending) = (facts.mig.enabled, facts.mig.pending);
        for Instance { id, profile_id, placement, computes } in facts.mig.instances {
            let computes = Vec::from_iter(computes.iter().map(|compute| (compute.id, compute.slices)));
            let shape = gpu.profile.shapes.iter().find(|shape| shape.id == profile_id);
            if !shape
                .is_some_and(|shape| common::add_instance(&mut gpu, id, shape, placement.start, &computes))
            {
                return Err(format!("its GPU instance {id} fits no MIG profile or placement"));
            }
        }
        Ok(gpu)
    }

    fn fabric(&self, index: usize) -> Result<(Phase, u128, u32), String> {
        let asked = self
            .nvml
            .iter()
            .find(|exchange| exchange.question == Question::Fabric && exchange.gpu == Some(index));
        let Some(facts) = asked.map(Exchange::read::<FabricFacts>).transpose()?.flatten() else {
            return Ok((Phase::Absent, 0, 0));
        };
        let phase = match (facts.state, facts.status) {
            (0, _) => Phase::Absent,
            (3, 0) => Phase::Ready,
            (3, _) => Phase::Broken,
            _ => Phase::Starting,
        };
        Ok((phase, u128::from_be_bytes(facts.cluster), facts.clique))
    }
}

impl Exchange {
    fn read<T: DeserializeOwned>(&self) -> Result<Option<T>, String> {
        Option::deserialize(&self.answer)
            .map_err(|cause| format!("an answer to {:?} is damaged: {cause}", self.question))
    }

    /// A hang or a delay goes to one call that the question makes.
    fn replay(&self, state: &mut State) {
        let own_call = match self.question {
            Question::Start => "nvmlInit",
            Question::Describe => "nvmlDeviceGetCudaComputeCapability",
            Question::Fabric => "nvmlDeviceGetGpuFabricInfo",
            Question::Links => "nvmlDeviceGetNvLinkState",
            Question::Linked => return,
        };
        let gpu = self.gpu.and_then(|index| state.gpus.get_mut(index));
        let fault = |effect| Some(Fault { call: own_call.into(), effect, gpu: self.gpu });
        state.faults.extend(match (self.error.as_deref(), gpu) {
            (Some(error), Some(gpu)) if error.contains("fell off the bus") => {
                gpu.lost = true;
                None
            }
            (Some(error), _) if error.starts_with("no answer") => fault(Effect::Hang),
            (Some(error), _) => failed_call(error, self.gpu),
            _ if self.milliseconds >= SLOW_MILLISECONDS && self.question != Question::Links => {
                fault(Effect::Delay(self.milliseconds))
            }
            _ => None,
        });
    }
}

fn shape(profile: &MigProfile) -> Result<Shape, String> {
    let [multiprocessors, copy, decoders, _encoders, jpeg, optical_flow] =
        profile.resources.engines.map(u32::from);
    let is_name = profile.name.len() < 32
        && profile.name.bytes().all(|b| b.is_ascii_alphanumeric() || b".+-".contains(&b));
    Ok(Shape {
        name: is_name.then(|| &*profile.name.clone().leak()).ok_or("a MIG profile has no usable name")?,
        index: profile.index,
        id: profile.id,
        max: profile.max_count,
        starts: Vec::from_iter(profile.placements.iter().map(|placement| placement.start)).leak(),
        size: profile.placements.first().map_or(1, |placement| placement.size),
        memory_mib: profile.resources.memory_mib.into(),
        engines: [multiprocessors, copy, decoders, jpeg, optical_flow],
    })
}

/// The queries that failed, and those that the card does not support. A later fault for a call wins.
fn faults_in(facts: &Facts, gpu: usize) -> impl Iterator<Item = Fault> {
    let unanswered = [
        ("nvmlDeviceGetUUID", facts.uuid.is_none()),
        ("nvmlDeviceGetMinorNumber", facts.minor.is_none()),
        ("nvmlDeviceGetPciInfo", facts.bus_id.is_none()),
        ("nvmlDeviceGetName", facts.name.is_none()),
        ("nvmlDeviceGetBrand", facts.brand.is_none()),
        ("nvmlDeviceGetArchitecture", facts.architecture.is_none()),
        ("nvmlDeviceGetCudaComputeCapability", facts.compute_capability.is_none()),
        ("nvmlDeviceGetMemoryInfo", facts.memory_bytes.is_none()),
    ];
    let unsupported = unanswered.into_iter().filter(|(_, is_unanswered)| *is_unanswered);
    let unsupported = unsupported.map(move |(call, _)| Fault {
        call: call.into(),
        effect: Effect::NotSupported,
        gpu: Some(gpu),
    });
    unsupported.chain(facts.failed_queries.iter().filter_map(move |error| failed_call(error, Some(gpu))))
}

/// From an error such as `nvmlDeviceGetName: an internal driver error occurred`.
fn failed_call(error: &str, gpu: Option<usize>) -> Option<Fault> {
    let call = unversioned(error.split_once(':')?.0);
    let is_call = call.starts_with("nvml") && call.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_call.then(|| Fault { call: call.into(), effect: Effect::Unknown, gpu })
}

/// The value of a `Key: value` line.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}
