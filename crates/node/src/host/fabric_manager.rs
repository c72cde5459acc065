//! Finds the fabric manager's process and reads its mode.

use std::fs;
use std::path::{Path, PathBuf};

use driver_volume::Root;

use super::{flag_value, processes};

/// The name `nv-fabricmanager`, cut to the 15 bytes that the kernel keeps of a program's name.
const PROCESS_NAME: &str = "nv-fabricmanage";
const USUAL_CONFIG: &str = "/usr/share/nvidia/nvswitch/fabricmanager.cfg";
const MAX_CONFIG_BYTES: u64 = 1 << 20;

/// The directory of the fabric manager's process in the host's `/proc`.
pub fn process(host_proc: &Path) -> Option<PathBuf> {
    let is_it = |process: &PathBuf| {
        fs::read_to_string(process.join("comm")).is_ok_and(|name| name.trim_end() == PROCESS_NAME)
    };
    processes(host_proc).ok()?.map(|(_, process)| process).find(is_it)
}

/// Whether the fabric manager has `FABRIC_MODE=1`, in which a GPU registers only when its fabric partition is
/// activated.
///
/// This reads the config file of the running process, which may be in a container. Failing that, it reads the first
/// config file found under `roots`.
pub fn shares_nvswitches(host_proc: &Path, roots: &[PathBuf]) -> bool {
    let read =
        |root: &Path, path: &str| Root::open(root).and_then(|root| root.read(path, MAX_CONFIG_BYTES)).ok();
    let of_process = |process: PathBuf| {
        let arguments = fs::read_to_string(process.join("cmdline")).ok()?;
        read(&process.join("root"), flag_value(&arguments, &["-c", "--config"]).unwrap_or(USUAL_CONFIG))
    };
    let running = process(host_proc).and_then(of_process);
    let config =
        running.or_else(|| roots.iter().find_map(|root| read(root, USUAL_CONFIG))).unwrap_or_default();
    mode(&String::from_utf8_lossy(&config)) == Some("1")
}

fn mode(config: &str) -> Option<&str> {
    let settings = config
        .trim_start_matches('\u{feff}')
        .lines()
        .filter_map(|line| line.split('#').next()?.split_once('='));
    settings
        .rev()
        .find(|(key, _)| key.trim().eq_ignore_ascii_case("FABRIC_MODE"))
        .map(|(_, value)| value.trim())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_last_setting_of_that_very_key_counts(before in "(?s).{0,40}", gap in "[ \t]{0,2}", end in "\r?\n| # 0\n", value in "[0-2]") {
            let config = format!("{before}\n{gap}FABRIC_MODE{gap}={gap}{value}{end}FABRIC_MODE_RESTART=9\n#FABRIC_MODE=9");
            prop_assert_eq!(super::mode(&config), Some(&*value));
        }
    }
}
