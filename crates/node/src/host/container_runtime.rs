//! Reads the container runtime's configuration. This module never edits it or restarts the runtime.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use driver_volume::Root;

use super::{flag_value, host_processes};

const CONTAINERD: &str = "containerd";
const CRI_O: &str = "crio";
const MAX_CONFIG_BYTES: u64 = 1 << 20;
const MAX_INCLUDED_FILES: usize = 64;

/// A containerd or CRI-O that runs on the host.
pub struct Runtime {
    pub name: &'static str,
    /// The path of the main configuration file.
    pub config: String,
    /// The text of the main file and of the files that it includes, in the order in which they take effect.
    text: String,
    root: Root,
}

impl Runtime {
    pub fn running(host_proc: &Path) -> io::Result<Vec<Self>> {
        let found = host_processes(host_proc, &[CONTAINERD, CRI_O])?;
        found.into_iter().map(|(name, process)| Self::of(name, &process)).collect()
    }

    fn of(name: &'static str, process: &Path) -> io::Result<Self> {
        let (arguments, root) =
            (fs::read_to_string(process.join("cmdline"))?, Root::open(&process.join("root"))?);
        let usual = if name == CRI_O { "/etc/crio/crio.conf" } else { "/etc/containerd/config.toml" };
        let config = flag_value(&arguments, &["-c", "--config"]).unwrap_or(usual);
        let read = |path: &Path| match root.read(path, MAX_CONFIG_BYTES) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => {
                Ok(String::new())
            }
            bytes => bytes.map(|bytes| without_comments(&String::from_utf8_lossy(&bytes))),
        };
        let mut text = read(config.as_ref())?;
        let patterns = match name {
            CRI_O => vec![
                Path::new(flag_value(&arguments, &["-d", "--config-dir"]).unwrap_or("/etc/crio/crio.conf.d"))
                    .join("*"),
            ],
            _ => setting(&text, "imports")
                .iter()
                .flatten()
                .map(|import| Path::new(config).with_file_name(import))
                .collect(),
        };
        for path in patterns.iter().flat_map(|pattern| expand(&root, pattern)).take(MAX_INCLUDED_FILES) {
            text += &read(&path)?;
        }
        Ok(Self { name, config: config.into(), text, root })
    }

    /// The last value of a key in any section, as a list. A scalar value gives one item.
    pub fn setting(&self, key: &str) -> Option<Vec<&str>> {
        setting(&self.text, key)
    }

    /// Whether CDI is enabled, if that can be determined. `version` is the runtime version that the kubelet reports.
    /// Only containerd 1.x has CDI off by default.
    pub fn has_cdi_on(&self, version: Option<&str>) -> Option<bool> {
        if let Some(value) = self.setting("enable_cdi") {
            return Some(value == ["true"]);
        }
        let is_newer = self.name == CRI_O || self.setting("version").is_some_and(|format| format == ["3"]);
        if is_newer { Some(true) } else { Some(!version?.strip_prefix("containerd://")?.starts_with("1.")) }
    }

    /// Whether a file exists in the runtime's mount namespace.
    pub fn sees(&self, path: &Path) -> bool {
        self.root.resolve(path).is_ok()
    }
}

/// Expands a path whose last component may contain one `*`.
fn expand(root: &Root, pattern: &Path) -> Vec<PathBuf> {
    let halves = pattern.file_name().and_then(|name| name.to_str()?.split_once('*'));
    let Some(((start, end), directory)) = halves.zip(pattern.parent()) else { return vec![pattern.into()] };
    let names = root.resolve(directory).and_then(|entry| entry.list()).unwrap_or_default();
    names
        .iter()
        .filter(|name| name.starts_with(start) && name.ends_with(end))
        .map(|name| directory.join(name))
        .collect()
}

fn without_comments(text: &str) -> String {
    text.lines().flat_map(|line| [line.split('#').next().unwrap_or_default(), "\n"]).collect()
}

/// Finds a key's last value. This parses just enough TOML for unique key names and values without commas.
fn setting<'a>(text: &'a str, key: &str) -> Option<Vec<&'a str>> {
    let value = text.rmatch_indices(key).find_map(|(at, _)| {
        let is_whole = !text[..at].ends_with(|c: char| c.is_alphanumeric() || c == '_');
        text[at + key.len()..].trim_start_matches([' ', '\t', '"']).strip_prefix('=').filter(|_| is_whole)
    })?;
    let items = match value.trim_start().strip_prefix('[') {
        Some(list) => list.split(']').next(),
        None => value.split(['\n', ',', '}']).next(),
    };
    let plain = items?.split(',').map(|item| item.trim().trim_matches(['"', '\'']));
    Some(plain.filter(|item| !item.is_empty()).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_setting_is_read_from_the_file_that_containerd_was_given_and_from_its_imports() {
        let proc = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| testkit::write(proc.path().join("7").join(name), text);
        let has_cdi_on = |version| Runtime::running(proc.path()).unwrap()[0].has_cdi_on(version);
        write("comm", "containerd\n");
        write("cmdline", "containerd\0--config=/k3s/main.toml\0");
        write("root/k3s/main.toml", "imports = [\"conf.d/*.toml\"]\n# enable_cdi = true");
        write("root/k3s/conf.d/a.old", "enable_cdi = true");
        let versions = [Some("containerd://1.7.2"), Some("containerd://2.0.0"), None];
        assert_eq!(versions.map(has_cdi_on), [Some(false), Some(true), None]);
        for on in [true, false] {
            write("root/k3s/conf.d/a.toml", &format!("enable_cdi = {on} # by hand"));
            assert_eq!(versions.map(has_cdi_on), [Some(on); 3]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn the_last_list_of_that_very_key_counts(
            before in "(?s).{0,40}",
            items in prop::collection::vec("[a-zé/*.]{1,8}", 0..4),
            gap in "[ \n\t]{0,3}",
        ) {
            let list: String = items.iter().map(|item| format!("'{item}',{gap}")).collect();
            let text = format!("key = 1\n{before}\n\tkey=[{gap}{list}]\nmy_key = 2\nkey_two = 3");
            prop_assert_eq!(setting(&text, "key").unwrap(), items);
        }
    }
}
