//! A node's state, from what was recorded on a real one.

mod bundle;
mod models;
mod smi;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use driver_volume::DriverVersion;
use encoding_rs_io::DecodeReaderBytes;

use crate::model::mig::{Instance, MAX_INSTANCES};
use crate::model::profile::Profile;
use crate::model::shapes::Shape;
use crate::node::MAX_GPUS;
use crate::{Gpu, Phase, State};

/// A GPU takes up to 70 kB of XML.
const MAX_BYTES: u64 = 16 << 20;

/// `id` becomes the node's.
pub(crate) fn read(path: &Path, id: String) -> Result<State, String> {
    let mut text = String::new();
    let read = File::open(path)
        .and_then(|file| DecodeReaderBytes::new(file).take(MAX_BYTES + 1).read_to_string(&mut text));
    if read.map_err(|cause| cause.to_string())? as u64 > MAX_BYTES {
        return Err(format!("it is over the limit of {} MiB", MAX_BYTES >> 20));
    }
    parse(&text, id)
}

fn parse(text: &str, id: String) -> Result<State, String> {
    let text = text.trim();
    let state = match text.chars().next() {
        Some('<') => smi::parse(text, id)?,
        Some('{') => bundle::parse(text, id)?,
        _ => {
            return Err(
                "it is neither the output of `nvidia-smi -q -x` nor of `gpu-dra doctor --bundle`".into()
            );
        }
    };
    let distinct =
        |key: fn(&Gpu) -> String| BTreeSet::from_iter(state.gpus.iter().map(key)).len() == state.gpus.len();
    if !distinct(|gpu| gpu.uuid.clone()) || !distinct(Gpu::address) {
        return Err("two of its GPUs have the same UUID or PCI address".into());
    }
    Ok(state)
}

fn check_count(gpus: usize) -> Result<(), String> {
    (gpus <= MAX_GPUS as usize)
        .then_some(())
        .ok_or(format!("it has {gpus} GPUs, and a node has at most {MAX_GPUS}"))
}

/// It becomes part of file names.
fn driver_version(text: &str) -> Result<String, String> {
    Ok(text.parse::<DriverVersion>()?.to_string())
}

/// A GPU at a bus ID such as `00000000:1A:00.0`. One whose UUID was blanked out gets one made of its minor.
fn gpu(profile: &Profile, uuid: &str, minor: u32, bus_id: &str) -> Result<Gpu, String> {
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
fn add_instance(gpu: &mut Gpu, id: u32, shape: &'static Shape, start: u32, computes: &[(u32, u32)]) -> bool {
    let is_sound =
        id < MAX_INSTANCES && computes.iter().all(|(id, slices)| *id < 8 && (1..=8).contains(slices));
    let fits = is_sound && gpu.mig.clone().create(gpu.profile, shape, start).is_ok();
    let instance =
        Instance { shape: Some(shape), start, computes: computes.iter().copied().collect(), busy: false };
    fits && gpu.mig.instances.insert(id, instance).is_none()
}

/// Takes each GPU's phase, cluster and clique. The first GPU that is on a fabric speaks for the node.
fn set_fabric(state: &mut State, of_gpus: &[(Phase, u128, u32)]) {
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SAMPLES: [&str; 2] = [
        include_str!("../../tests/recordings/mixed.xml"),
        include_str!("../../tests/recordings/bundle.json"),
    ];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn whatever_a_value_is_the_result_is_a_refusal_or_a_state_that_can_be_stored(
            sample in 0..2_usize,
            at: prop::sample::Index,
            value in "0|4294967295|18446744073709551615|[0-9]{1,3}|N/A|[ |a\n/.é]{0,4}",
        ) {
            let text = SAMPLES[sample];
            let is_digit = |at: usize| text.as_bytes()[at].is_ascii_digit();
            let start = *at.get(&Vec::from_iter((1..text.len()).filter(|at| is_digit(*at) && !is_digit(at - 1))));
            let end = (start..).find(|at| !is_digit(*at)).unwrap();
            if let Ok(state) = parse(&[&text[..start], &value, &text[end..]].concat(), "id".into()) {
                prop_assert_eq!(State::parse(&state.to_string()), Some(state));
            }
        }
    }
}
