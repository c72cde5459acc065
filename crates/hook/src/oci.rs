//! What the hook needs from the runtime's state and the container's configuration.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::Error;
use crate::parent;
use crate::warnings::Warnings;

const MAX_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
pub(crate) struct State {
    #[serde(default)]
    bundle: PathBuf,
    /// The root filesystem's path. Only crun sets this field.
    root: Option<PathBuf>,
    pid: Option<u32>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Config {
    root: Option<Root>,
    pub(crate) process: Process,
    pub(crate) mounts: Vec<Mount>,
    pub(crate) linux: Linux,
}

#[derive(Deserialize)]
struct Root {
    path: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Process {
    env: Option<Vec<String>>,
    args: Option<Vec<String>>,
    pub(crate) cwd: PathBuf,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Mount {
    pub(crate) destination: PathBuf,
    pub(crate) source: PathBuf,
    #[serde(rename = "type")]
    kind: String,
    options: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Linux {
    /// The SELinux label of the container's mounts, or empty.
    pub(crate) mount_label: String,
}

impl State {
    pub(crate) fn read(input: impl Read) -> Result<Self, Error> {
        let mut state: Self = read_json(input).map_err(bad_state)?;
        // crun reports its working directory as the bundle, and that becomes `/` while crun prepares mounts
        // for a user namespace.
        if state.bundle == Path::new("/")
            && let Some(bundle) = parent::path_after("--bundle")
        {
            state.bundle = bundle;
        }
        Ok(state)
    }

    /// The container's first process, in the runtime's PID namespace.
    pub(crate) fn pid(&self) -> Result<u32, Error> {
        self.pid.filter(|pid| *pid > 0).ok_or_else(|| bad_state(io::Error::other("it has no pid")))
    }

    pub(crate) fn config(&self) -> Result<Config, Error> {
        if !self.bundle.is_absolute() {
            return Err(Error::Usage("the OCI state's bundle must be an absolute path"));
        }
        let path = self.bundle.join("config.json");
        let config = File::open(&path).and_then(read_json);
        config.map_err(|cause| Error::Input { what: path.display().to_string(), cause })
    }

    /// The root filesystem's path on the host, and the configuration.
    ///
    /// An SELinux policy or a user namespace can make the bundle unreadable. The state's `root` is then used,
    /// with an empty configuration.
    pub(crate) fn container(&self, warnings: &mut Warnings) -> Result<(PathBuf, Config), Error> {
        let config = match self.config() {
            Err(error @ Error::Input { .. }) if self.root.is_some() => {
                warnings.0.push(error.to_string());
                Config::default()
            }
            other => other?,
        };
        let root = self.root.as_ref().or(config.root.as_ref().map(|root| &root.path));
        let root =
            root.ok_or_else(|| bad_state(io::Error::other("neither it nor the bundle names a root")))?;
        Ok((self.bundle.join(root), config))
    }
}

impl Process {
    pub(crate) fn variable(&self, name: &str) -> &str {
        let mut settings = self.env.iter().flatten().rev();
        settings.find_map(|setting| setting.strip_prefix(name)?.strip_prefix('=')).unwrap_or_default()
    }

    /// The paths at which the runtime will look for the container's first program.
    pub(crate) fn program_paths(&self) -> Vec<PathBuf> {
        match self.args.iter().flatten().next() {
            None => Vec::new(),
            Some(path) if path.contains('/') => vec![self.cwd.join(path)],
            Some(name) => {
                self.variable("PATH").split(':').map(|directory| Path::new(directory).join(name)).collect()
            }
        }
    }
}

impl Mount {
    pub(crate) fn has_option(&self, option: &str) -> bool {
        self.options.iter().flatten().any(|own| own == option)
    }

    /// Whether it is a filesystem that starts empty and ends with the container.
    pub(crate) fn is_new_tmpfs(&self) -> bool {
        self.kind == "tmpfs" && !self.has_option("bind") && !self.has_option("rbind")
    }
}

fn bad_state(cause: io::Error) -> Error {
    Error::Input { what: "the OCI state on standard input".into(), cause }
}

fn read_json<T: DeserializeOwned>(source: impl Read) -> io::Result<T> {
    let mut bytes = Vec::with_capacity(16 << 10);
    if source.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("over the limit of {MAX_BYTES} bytes")));
    }
    Ok(serde_json::from_slice(&bytes)?)
}
