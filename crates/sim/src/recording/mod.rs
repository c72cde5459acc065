//! A node's state, from what was recorded on a real one.

mod bundle;
mod common;
mod models;
mod smi;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;

use crate::{Gpu, State};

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
