//! The little that the hook needs from the runtime's state and the container's configuration.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::Error;

const MAX_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
struct State {
    bundle: PathBuf,
    /// Only crun gives this.
    root: Option<PathBuf>,
}

#[derive(Deserialize)]
struct Started {
    pid: u32,
}

#[derive(Deserialize)]
struct Config {
    root: Root,
    #[serde(default)]
    process: Process,
    #[serde(default)]
    linux: Linux,
}

#[derive(Deserialize)]
struct Root {
    path: PathBuf,
}

#[derive(Default, Deserialize)]
struct Process {
    env: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Linux {
    mount_label: String,
}

pub(crate) struct Container {
    /// The root filesystem's path on the host.
    pub(crate) root: PathBuf,
    /// The `PATH` that its process will have.
    pub(crate) search_path: String,
    /// The SELinux label of its mounts, or empty.
    pub(crate) mount_label: String,
}

impl Container {
    pub(crate) fn from_state(state: impl Read) -> Result<Self, Error> {
        let state: State = read_state(state)?;
        if !state.bundle.is_absolute() {
            return Err(Error::Usage("the OCI state's bundle must be an absolute path"));
        }
        let path = state.bundle.join("config.json");
        let config: Config = File::open(&path)
            .and_then(read_json)
            .map_err(|cause| Error::Input { what: path.display().to_string(), cause })?;
        let env = config.process.env.unwrap_or_default();
        Ok(Self {
            mount_label: config.linux.mount_label,
            root: state.bundle.join(state.root.unwrap_or(config.root.path)),
            search_path: env
                .iter()
                .rev()
                .find_map(|setting| setting.strip_prefix("PATH="))
                .unwrap_or_default()
                .into(),
        })
    }
}

/// The container's first process, in the runtime's PID namespace.
pub(crate) fn pid_from_state(state: impl Read) -> Result<u32, Error> {
    read_state(state).map(|Started { pid }| pid)
}

fn read_state<T: DeserializeOwned>(state: impl Read) -> Result<T, Error> {
    read_json(state).map_err(|cause| Error::Input { what: "the OCI state on standard input".into(), cause })
}

fn read_json<T: DeserializeOwned>(source: impl Read) -> io::Result<T> {
    let mut bytes = Vec::with_capacity(16 << 10);
    if source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("over the limit of {MAX_BYTES} bytes")));
    }
    Ok(serde_json::from_slice(&bytes)?)
}
