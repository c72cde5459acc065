//! A container under the real runc, with the hook.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use testkit::stdout_of;

use crate::{copy, program, test_root, with_own_mounts};

/// An OCI bundle.
pub struct Container {
    /// Its `config.json`, for a test to alter.
    pub config: Value,
    /// Shell commands that change the runtime's own cgroup or mounts before it starts.
    pub before_runtime: String,
    /// An image that is too large to copy, and so lies under the root filesystem as an overlay.
    lower: Option<PathBuf>,
    bundle: tempfile::TempDir,
}

impl Container {
    /// A container of a copy of `image`.
    pub fn new(image: &Path, volume: &Path) -> Self {
        let container = Self::prepare(None).with_library_volume(volume);
        copy(image, &container.rootfs());
        container
    }

    /// A container of `image` itself, which stays unchanged. Its writes last for one run.
    pub fn over(image: &Path, volume: &Path) -> Self {
        Self::plain(image).with_library_volume(volume)
    }

    /// The same, with no library volume and no hooks.
    pub fn plain(image: &Path) -> Self {
        Self::prepare(Some(image.into()))
    }

    fn prepare(lower: Option<PathBuf>) -> Self {
        let bundle = tempfile::tempdir().unwrap();
        fs::set_permissions(bundle.path(), fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(bundle.path().join("rootfs")).unwrap();

        let namespaces = ["pid", "mount", "ipc", "network"].map(|kind| json!({"type": kind}));
        let capabilities = ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"];
        let config = json!({
            "ociVersion": "1.1.0",
            "root": {"path": "rootfs"},
            "process": {"cwd": "/", "user": {"uid": 0, "gid": 0}, "env": ["PATH=/usr/sbin:/usr/bin:/sbin:/bin"],
                        "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities}},
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["mode=755"]},
            ],
            "hooks": {"createRuntime": [], "createContainer": []},
            "linux": {"namespaces": namespaces},
        });
        // A user namespace's root may be unable to reach the build directory.
        copy(&program("gpu-dra-hook"), &bundle.path().join("gpu-dra-hook"));
        Self { config, before_runtime: String::new(), lower, bundle }
    }

    fn with_library_volume(mut self, volume: &Path) -> Self {
        let options = ["ro", "nosuid", "nodev", "bind"];
        self.push(
            "/mounts",
            json!({"destination": "/usr/local/nvidia", "source": volume, "options": options}),
        );
        self.add_hook("createContainer", json!(["gpu-dra-hook", "setup", "--volume", volume]));
        self
    }

    /// Runs `gpu-dra-hook` at this stage, with these arguments from `argv[0]` on.
    pub fn add_hook(&mut self, stage: &str, arguments: Value) {
        let path = self.bundle.path().join("gpu-dra-hook");
        let hook = json!({"path": path, "args": arguments, "env": ["LC_ALL=C"], "timeout": 30});
        self.push(&format!("/hooks/{stage}"), hook);
    }

    /// The root filesystem, on the host.
    pub fn rootfs(&self) -> PathBuf {
        self.bundle.path().join("rootfs")
    }

    /// Mounts a new host directory, on the same filesystem as the root, and returns it.
    pub fn add_volume(&mut self, destination: &str) -> PathBuf {
        let source = self.bundle.path().join(destination.replace('/', "-"));
        fs::create_dir(&source).unwrap();
        self.push("/mounts", json!({"destination": destination, "source": source, "options": ["bind"]}));
        source
    }

    /// Appends to a list of the configuration.
    pub fn push(&mut self, list: &str, value: Value) {
        self.config.pointer_mut(list).unwrap().as_array_mut().unwrap().push(value);
    }

    /// The command that runs a program in the container.
    pub fn command(&mut self, arguments: &[&str]) -> Command {
        self.config["process"]["args"] = json!(arguments);
        fs::write(self.bundle.path().join("config.json"), self.config.to_string()).unwrap();
        let mut command = with_own_mounts(
            r#"if [ "$2" ]; then
                 mkdir -p layers && mount -t tmpfs tmpfs layers && mkdir layers/upper layers/work
                 mount -t overlay -o "lowerdir=$2,upperdir=layers/upper,workdir=layers/work" overlay rootfs
               fi
               eval "$3"
               exec "$1" --root "$PWD/runc" run "gpu-dra-test-$$""#,
        );
        command.arg(test_root("kubernetes").join("bin/runc")).arg(self.lower.clone().unwrap_or_default());
        command.arg(&self.before_runtime).current_dir(self.bundle.path());
        command
    }

    /// Runs a shell script that must succeed.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> String {
        stdout_of(&mut self.command(&["sh", "-ec", script])).trim_end().into()
    }
}
