//! Declared MIG layouts: how the operator wants each GPU partitioned.
//!
//! ```text
//! 1g.10gb                               every GPU, as many as fit
//! 0=3g.40gb,1g.10gb*4; 1=none; *=2g.20gb*    by minor, name, UUID or PCI address; `*` alone is "the rest", or "as many as fit"
//! ```

mod verdict;

use std::str::FromStr;

use nvidia::Gpu;
use verdict::Declared;
pub use verdict::{Target, Verdict};

use crate::GpuId;

pub const ANNOTATION: &str = "gpu.nvidia.com/mig-layout";

const MAX_BYTES: usize = 8 << 10;
/// The limit on partitions per GPU. No card has this many slices.
const MAX_PARTITIONS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The key `None` stands for `*`.
    entries: Vec<(Option<GpuId>, Declared)>,
}

impl Layout {
    pub fn verdict(&self, gpu: &Gpu) -> Verdict {
        let mut keys = GpuId::all_of(gpu).map(Some).chain([None]);
        let declared = keys.find_map(|key| self.entries.iter().find(|(entry, _)| *entry == key));
        declared.map_or(Verdict::Undeclared, |(_, declared)| verdict::compare(declared, gpu))
    }

    /// The keys that match no GPU on the node. They may be typos.
    pub fn unmatched<'a>(&'a self, gpus: &'a [Gpu]) -> impl Iterator<Item = &'a GpuId> {
        let keys = self.entries.iter().filter_map(|(key, _)| key.as_ref());
        keys.filter(|key| !gpus.iter().any(|gpu| key.is_of(gpu)))
    }
}

impl FromStr for Layout {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("a MIG layout is at most {MAX_BYTES} bytes"));
        }
        let mut entries: Vec<(Option<GpuId>, Declared)> = Vec::new();
        for entry in text.split([';', '\n']).map(trim_list).filter(|entry| !entry.is_empty()) {
            let (key, declared) = match entry.split_once('=') {
                Some((key, list)) => (key.trim(), parse_declared(list)?),
                None if entry.contains([',', '*']) || entry.eq_ignore_ascii_case("none") => {
                    ("*", parse_declared(entry)?)
                }
                None => ("*", Declared::Filled(profile_name(entry)?)),
            };
            let id = match key.parse() {
                _ if key == "*" => None,
                Ok(minor) => Some(GpuId::Minor(minor)),
                Err(_) => Some(key.parse().map_err(|cause| format!("{cause}, nor its minor or `*`"))?),
            };
            if entries.iter().any(|(earlier, _)| *earlier == id) {
                return Err(format!(
                    "there are two entries for {key:?}; separate a GPU's profiles with commas"
                ));
            }
            entries.push((id, declared));
        }
        Ok(Self { entries })
    }
}

fn trim_list(text: &str) -> &str {
    text.trim_matches(|c: char| c == ',' || c.is_whitespace())
}

fn parse_declared(list: &str) -> Result<Declared, String> {
    let list = trim_list(list);
    match list {
        _ if list.eq_ignore_ascii_case("none") => return Ok(Declared::Whole),
        only if only.ends_with('*') && !only.contains(',') => {
            return profile_name(&only[..only.len() - 1]).map(Declared::Filled);
        }
        _ => {}
    }
    let mut names = Vec::new();
    for item in list.split(',') {
        let (name, count) = item.split_once('*').unwrap_or((item, "1"));
        let count =
            count.trim().parse().ok().filter(|count| (1..=MAX_PARTITIONS - names.len()).contains(count));
        let count = count.ok_or_else(|| {
            format!("{:?} needs a count from 1, and a GPU has at most {MAX_PARTITIONS}", item.trim())
        })?;
        names.extend(std::iter::repeat_n(profile_name(name)?, count));
    }
    Ok(Declared::Listed(names))
}

/// Checks only the syntax of a profile name, because the valid profiles differ from card to card.
pub fn profile_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_lowercase();
    let is_name = name.starts_with(|c: char| c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || ".+-".contains(c));
    is_name
        .then_some(name)
        .ok_or_else(|| format!("{:?} is not a MIG profile such as 1g.10gb, or `none`", text.trim()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn each_form_is_read() {
        let listed = |names: &[&str]| Declared::Listed(names.iter().map(|name| (*name).into()).collect());
        let layout: Layout =
            " GPU-0 = 3g.20gb, 1G.5GB * 2, ;1=None,\r\ngpu-A=7g.40gb; 1A:00.0=none; 1g.5gb+me,"
                .parse()
                .unwrap();
        let expected = [
            ("gpu-0", listed(&["3g.20gb", "1g.5gb", "1g.5gb"])),
            ("gpu-1", Declared::Whole),
            ("GPU-a", listed(&["7g.40gb"])),
            ("0000:1a:00.0", Declared::Whole),
            ("*", Declared::Filled("1g.5gb+me".into())),
        ];
        assert_eq!(layout.entries, expected.map(|(key, declared)| (key.parse().ok(), declared)));
        assert_eq!("*=1g.5gb*".parse::<Layout>(), "1g.5gb".parse());
    }

    #[test]
    fn mistakes_are_named() {
        for (text, message) in [
            ("all-1g.5gb", "not a MIG profile"),
            ("first=1g.5gb", "not a GPU's name"),
            ("1g.5gb;2g.10gb", "two entries"),
            ("0=1g.5gb*0", "needs a count"),
            ("0=1g.5gb*,2g.10gb", "needs a count"),
            (&"0=1g.5gb;".repeat(1000), "at most 8192 bytes"),
        ] {
            assert!(text.parse::<Layout>().unwrap_err().contains(message), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn whatever_is_accepted_is_small(text in "(1g\\.5gb|none|[0-9]{1,3}|[=*,; é]){0,10}") {
            for (_, declared) in text.parse::<Layout>().unwrap_or_default().entries {
                let is_too_long = matches!(declared, Declared::Listed(names) if names.is_empty() || names.len() > MAX_PARTITIONS);
                prop_assert!(!is_too_long);
            }
        }
    }
}
