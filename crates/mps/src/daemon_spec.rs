//! The spec of an MPS control daemon, and its file format.

use std::num::NonZeroU64;
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The spec file's version. Raise it only for a change that an older supervisor must not ignore: unknown
/// fields are ignored.
const VERSION: u32 = 1;

/// The desired configuration of one control daemon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DaemonSpec {
    /// The library volume that has the MPS programs and their libraries.
    pub volume: PathBuf,
    /// The devices that the daemon serves. Clients number them in this order.
    pub devices: Vec<Device>,
    /// The part of a device's threads that each client may use, from 1 to 100.
    pub thread_percentage: Option<u8>,
    /// Whether clients of different users share one server, and do not wait for each other.
    pub multi_user: bool,
    /// The size of the shared memory, which is also the clients' `/dev/shm`. A later spec for the same ID
    /// does not resize it.
    pub shm_mib: NonZeroU64,
    /// The device nodes that the daemon opens. The supervisor creates those that its container lacks.
    pub nodes: Vec<DeviceNode>,
}

/// A whole GPU or a MIG device.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Device {
    /// The device's UUID, with its `GPU-` or `MIG-` prefix.
    pub uuid: String,
    /// The memory that each client may allocate on the device.
    pub memory_limit_mib: Option<NonZeroU64>,
}

/// A character device of the driver.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceNode {
    /// Such as `/dev/nvidia0` or `/dev/nvidia-caps/nvidia-cap21`.
    pub path: PathBuf,
    /// The major number.
    pub major: u32,
    /// The minor number.
    pub minor: u32,
}

/// The stored form of a [`DaemonSpec`], in `wishes/<id>`.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SpecFile {
    version: u32,
    boot_id: String,
    /// Distinguishes this file from an equal spec that was withdrawn, whose daemon may still be quitting.
    made_at: String,
    daemon: DaemonSpec,
}

impl SpecFile {
    pub(crate) fn text(daemon: &DaemonSpec, boot_id: &str) -> Result<String, String> {
        daemon.check()?;
        let made_at = format!("{:?}", std::time::UNIX_EPOCH.elapsed().unwrap_or_default());
        let spec = Self { version: VERSION, boot_id: boot_id.into(), made_at, daemon: daemon.clone() };
        serde_json::to_string(&spec).map_err(|cause| cause.to_string())
    }

    /// Parses a spec file. Fails if the file is damaged, invalid, of another version or from an earlier boot.
    pub(crate) fn daemon(text: &str, boot_id: &str) -> Result<DaemonSpec, String> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |cause| format!("the MPS daemon's spec is damaged ({cause}); write it again");
        let Versioned { version } = serde_json::from_str(text).map_err(damaged)?;
        if version != VERSION {
            return Err(format!(
                "the MPS daemon's spec has version {version}, not {VERSION}; upgrade the MPS supervisor"
            ));
        }
        let spec: Self = serde_json::from_str(text).map_err(damaged)?;
        if spec.boot_id != boot_id {
            return Err(
                "the MPS daemon's spec is from an earlier boot, whose devices may be gone; write it again"
                    .into(),
            );
        }
        spec.daemon.check().map(|()| spec.daemon)
    }
}

impl DaemonSpec {
    fn check(&self) -> Result<(), String> {
        let is_uuid = |uuid: &str| (uuid.starts_with("GPU-") || uuid.starts_with("MIG-")) && is_name(uuid);
        if self.devices.is_empty() {
            Err("an MPS daemon needs at least one device".into())
        } else if let Some(Device { uuid, .. }) = self.devices.iter().find(|device| !is_uuid(&device.uuid)) {
            Err(format!("{uuid:?} is not the UUID of a GPU or of a MIG device"))
        } else if let Some(percentage @ (0 | 101..)) = self.thread_percentage {
            Err(format!("MPS takes a thread percentage from 1 to 100, not {percentage}"))
        } else if let Some(node) = self.nodes.iter().find(|node| node.below_dev().is_none()) {
            Err(format!("{} is not a path such as /dev/nvidia0", node.path.display()))
        } else if !self.volume.is_absolute() {
            Err(format!("the library volume's path, {}, is not absolute", self.volume.display()))
        } else {
            Ok(())
        }
    }
}

impl DeviceNode {
    /// The path relative to `/dev`. `None` unless it starts with `/dev/nvidia`.
    pub(crate) fn below_dev(&self) -> Option<&Path> {
        let rest = self.path.strip_prefix("/dev").ok()?;
        let stays_inside = rest.components().all(|part| matches!(part, Component::Normal(_)));
        (stays_inside && rest.to_str()?.starts_with("nvidia")).then_some(rest)
    }
}

/// Whether `text` is safe as a file name and in a comma-separated list.
pub(crate) fn is_name(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const FIRST_RELEASE: &str = r#"{"version":1,"bootId":"b","madeAt":"1s","daemon":{"volume":"/v",
        "devices":[{"uuid":"GPU-1","memoryLimitMib":9}],"threadPercentage":50,"multiUser":false,"shmMib":64,
        "nodes":[{"path":"/dev/nvidia0","major":195,"minor":0}]}}"#;

    #[test]
    fn unknown_fields_are_ignored_and_all_else_that_is_odd_is_refused() {
        let with = |old, new| SpecFile::daemon(&FIRST_RELEASE.replace(old, new), "b");
        assert_eq!(with(r#""volume""#, r#""later":[],"volume""#).unwrap().thread_percentage, Some(50));
        for (old, new, cause) in [
            (r#""version":1"#, r#""version":2"#, "upgrade the MPS supervisor"),
            (r#""b""#, r#""a""#, "earlier boot"),
            ("50", "0", "from 1 to 100"),
            ("GPU-1", "GPU-1,0", "not the UUID"),
            ("nvidia0", "nvidia-caps/../null", "not a path such as"),
            ("nvidia0", "null", "not a path such as"),
            ("64", "0", "damaged"),
        ] {
            assert!(with(old, new).unwrap_err().contains(cause), "{new}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_changed_spec_is_refused_or_can_be_written_again(at in 0..FIRST_RELEASE.len(), new in "[ -~]{0,2}") {
            let mut text = FIRST_RELEASE.to_owned();
            text.replace_range(at..=at, &new);
            if let Ok(daemon) = SpecFile::daemon(&text, "b") {
                prop_assert_eq!(SpecFile::daemon(&SpecFile::text(&daemon, "c").unwrap(), "c"), Ok(daemon));
            }
        }
    }
}
