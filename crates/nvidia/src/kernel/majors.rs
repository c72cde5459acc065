//! The character majors of the driver's modules.

use std::collections::BTreeMap;

/// The character majors in `/proc/devices`. Most are dynamic, and change when a module is reloaded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Majors(BTreeMap<String, u32>);

impl Majors {
    pub(super) fn parse(text: &str) -> Self {
        let character = text.lines().skip_while(|line| *line != "Character devices:").skip(1);
        let entries = character.map_while(|line| {
            let (major, name) = line.trim().split_once(' ')?;
            Some((name.to_owned(), major.parse().ok()?))
        });
        Self(entries.filter(|(name, _)| name.starts_with("nvidia") || name == "gdrdrv").collect())
    }

    /// The major of the GPUs and of `nvidiactl`.
    pub fn gpu(&self) -> Option<u32> {
        self.named("nvidia").or(self.named("nvidia-frontend"))
    }

    /// The major of one of the driver's modules, such as `nvidia-uvm`.
    pub fn named(&self, name: &str) -> Option<u32> {
        self.0.get(name).copied()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn majors_are_whole_names_of_the_character_section() {
        let text = "Character devices:\n  1 mem\n195 nvidia-frontend\n508 nvidia-uvm-x\n\nBlock devices:\n259 nvidia-uvm";
        let majors = Majors::parse(text);
        assert_eq!((majors.gpu(), majors.named("nvidia-uvm")), (Some(195), None));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_major_is_found_whatever_follows(major: u32, noise in "(?s).{0,80}") {
            let majors = Majors::parse(&format!("Character devices:\n{major:3} nvidia-uvm\n\n{noise}"));
            prop_assert_eq!(majors.named("nvidia-uvm"), Some(major));
        }

    }
}
