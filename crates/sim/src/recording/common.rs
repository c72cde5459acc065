//! Checks and conversions that both recording formats need.

use driver_volume::DriverVersion;

use crate::limits::MAX_GPUS;
use crate::model::mig::{Instance, MAX_INSTANCES};
use crate::model::profile::Profile;
use crate::model::shapes::Shape;
use crate::{Gpu, Phase, State};

pub(super) fn check_count(gpus: usize) -> Result<(), String> {
    (gpus <= MAX_GPUS as usize)
        .then_some(())
        .ok_or(format!("it has {gpus} GPUs, and a node has at most {MAX_GPUS}"))
}

/// It becomes part of file names.
pub(super) fn driver_version(text: &str) -> Result<String, String> {
    Ok(text.parse::<DriverVersion>()?.to_string())
}

/// A GPU at a bus ID such as `00000000:1A:00.0`. One whose UUID was blanked out gets one made of its minor.
pub(super) fn gpu(profile: &Profile, uuid: &str, minor: u32, bus_id: &str) -> Result<Gpu, String> {
    let is_uuid = uuid.starts_with("GPU-")
        && uuid.len() <= 64
        && uuid.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
    let uuid = if is_uuid { uuid.into() } else { format!("GPU-ffffffff-0000-0000-0000-{minor:012}") };
    let numbers: Option<Vec<_>> =
        bus_id.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect();
    let Some([domain @ ..=0xffff, bus @ ..=0xff, slot @ ..=0x1f, 0]) = numbers.as_deref() else {
        return Err(format!("{bus_id:.40?} is not a GPU's PCI address, such as 00000000:1A:00.0"));
    };
    let profile = Profile::parse(&profile.to_string()).filter(|profile| profile.product.len() < 64);
    let profile = profile.ok_or("its name, memory or MIG profiles are out of range")?;
    Ok(Gpu { domain: *domain, bus: *bus, slot: *slot, ..Gpu::new(profile, uuid, minor) })
}

/// `computes` are the ID and the slices of each compute instance.
pub(super) fn add_instance(
    gpu: &mut Gpu,
    id: u32,
    shape: &'static Shape,
    start: u32,
    computes: &[(u32, u32)],
) -> bool {
    let is_sound =
        id < MAX_INSTANCES && computes.iter().all(|(id, slices)| *id < 8 && (1..=8).contains(slices));
    let fits = is_sound && gpu.mig.clone().create(gpu.profile, shape, start).is_ok();
    let instance =
        Instance { shape: Some(shape), start, computes: computes.iter().copied().collect(), busy: false };
    fits && gpu.mig.instances.insert(id, instance).is_none()
}

/// Takes each GPU's phase, cluster and clique. The first GPU that is on a fabric speaks for the node.
pub(super) fn set_fabric(state: &mut State, of_gpus: &[(Phase, u128, u32)]) {
    let first = of_gpus
        .iter()
        .filter(|(phase, ..)| *phase != Phase::Absent)
        .min_by_key(|(phase, ..)| *phase != Phase::Ready);
    (state.fabric.phase, state.fabric.cluster, state.fabric.clique) =
        first.copied().unwrap_or((Phase::Absent, 0, 0));
    for (gpu, (phase, ..)) in state.gpus.iter_mut().zip(of_gpus) {
        gpu.fabric_phase = Some(*phase).filter(|own| *own != state.fabric.phase);
    }
}
