//! The kernel module's version, from `/proc/driver/nvidia/version`.

use super::text_files::field;

/// The open and the proprietary module put the version in different columns.
pub(super) fn parse_module_version(text: &str) -> Option<String> {
    let is_version =
        |word: &&str| word.contains('.') && word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    field(text, "NVRM version")?.split_whitespace().find(is_version).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_version_is_found_in_both_modules_wording() {
        let gcc = "GCC version:  gcc version 12.2.0 (Debian 12.2.0-14)";
        let closed =
            "NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.216.03  Fri Oct 25 22:43:06 UTC 2024";
        let open =
            "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.95.05  Release Build  (a@b)  Tue";
        assert_eq!(parse_module_version(&format!("{closed}\n{gcc}")).unwrap(), "535.216.03");
        assert_eq!(parse_module_version(&format!("{open}\n{gcc}")).unwrap(), "580.95.05");
        assert_eq!(parse_module_version(gcc), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_module_version_is_only_digits_and_dots(noise in "[0-9a. \t\né]{0,30}") {
            let version = parse_module_version(&format!("NVRM version:{noise}")).unwrap_or_default();
            prop_assert!(version.chars().all(|c| c.is_ascii_digit() || c == '.'));
        }

    }
}
