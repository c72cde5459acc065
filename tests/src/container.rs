//! A container under the real runc or crun, with the hook.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use hook::Setup;
use serde_json::{Value, json};
use testkit::stdout_of;

use crate::{copy, program, test_root, with_own_mounts};

/// An OCI runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs)]
pub enum Runtime {
    Runc,
    Crun,
}

/// An OCI bundle.
pub struct Container {
    /// Its `config.json`, for a test to alter.
    pub config: Value,
    /// What runs it.
    pub runtime: Runtime,
    /// Shell commands that change the runtime's own cgroup or mounts before it starts.
    pub before_runtime: String,
    /// An image that is too large to copy, and so lies under the root filesystem as an overlay.
    lower: Option<PathBuf>,
    bundle: tempfile::TempDir,
}

impl Container {
    /// A container of a copy of `image`.
    pub fn new(image: &Path, volume: &Path) -> Self {
        Self::of(image).with_library_volume(volume)
    }

    /// The same, with no library volume and no hooks.
    pub fn of(image: &Path) -> Self {
        let container = Self::prepare(None);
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
            "hooks": {"createRuntime": []},
            "linux": {"namespaces": namespaces, "devices": []},
        });
        // A user namespace's root may be unable to reach the build directory.
        copy(&program("gpu-dra-hook"), &bundle.path().join("gpu-dra-hook"));
        Self { config, runtime: Runtime::Runc, before_runtime: String::new(), lower, bundle }
    }

    fn with_library_volume(mut self, volume: &Path) -> Self {
        self.mount(volume, &Setup::staged_volume(), "ro");
        let setup = Setup { volume: volume.into(), is_staged: true, binds: Vec::new(), allow_compat: true };
        self.add_hook(setup.to_arguments());
        self
    }

    /// Runs `gpu-dra-hook` with these arguments from `argv[0]` on.
    pub fn add_hook(&mut self, arguments: Vec<String>) {
        let path = self.bundle.path().join("gpu-dra-hook");
        let hook = json!({"path": path, "args": arguments, "env": ["LC_ALL=C"], "timeout": 30});
        self.push("/hooks/createRuntime", hook);
    }

    /// Makes a CDI spec's container edits, as an engine does.
    pub fn apply(&mut self, edits: &Value) {
        let list = |name: &str| edits[name].as_array().cloned().unwrap_or_default();
        for mount in list("mounts") {
            let (destination, source) = (&mount["containerPath"], &mount["hostPath"]);
            self.push(
                "/mounts",
                json!({"destination": destination, "source": source, "options": mount["options"]}),
            );
        }
        list("deviceNodes").into_iter().for_each(|node| self.push("/linux/devices", node));
        list("hooks")
            .into_iter()
            .for_each(|hook| self.push(&format!("/hooks/{}", hook["hookName"].as_str().unwrap()), hook));
    }

    /// Gives it a user namespace, whose root owns the image.
    pub fn add_user_namespace(&mut self) {
        stdout_of(Command::new("chown").args(["-R", "100000:100000"]).arg(self.rootfs()));
        self.push("/linux/namespaces", json!({"type": "user"}));
        for mappings in ["uidMappings", "gidMappings"] {
            self.config["linux"][mappings] = json!([{"containerID": 0, "hostID": 100_000, "size": 65536}]);
        }
    }

    /// The root filesystem, on the host.
    pub fn rootfs(&self) -> PathBuf {
        self.bundle.path().join("rootfs")
    }

    /// Mounts a new host directory, on the same filesystem as the root, and returns it.
    pub fn add_volume(&mut self, destination: &str) -> PathBuf {
        let source = self.bundle.path().join(destination.replace('/', "-"));
        fs::create_dir(&source).unwrap();
        self.mount(&source, destination, "rw");
        source
    }

    /// Mounts a file or directory of the host. `access` is `ro` or `rw`.
    pub fn mount(&mut self, source: &Path, destination: &str, access: &str) {
        self.push(
            "/mounts",
            json!({"destination": destination, "source": source, "options": ["bind", access]}),
        );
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
               # crun refuses hybrid cgroups whose v2 half has a controller.
               if [ "$4" ] && mountpoint -q /sys/fs/cgroup/unified; then umount /sys/fs/cgroup/unified; fi
               eval "$3"
               exec "$1" $4 --root "$PWD/runc" run "gpu-dra-test-$$""#,
        );
        let (runtime, flags) = match self.runtime {
            Runtime::Runc => (test_root("kubernetes").join("bin/runc"), ""),
            Runtime::Crun => (test_root("crun").join("bin/crun"), "--cgroup-manager=disabled"),
        };
        command.arg(runtime).arg(self.lower.clone().unwrap_or_default());
        command.args([&self.before_runtime, flags]).current_dir(self.bundle.path());
        command
    }

    /// What the runtime says when it refuses to start the container.
    #[track_caller]
    pub fn refusal(&mut self) -> String {
        let output = self.command(&["true"]).output().unwrap();
        assert!(!output.status.success(), "{:?} has started it", self.runtime);
        String::from_utf8_lossy(&output.stderr).into()
    }

    /// Runs a shell script that must succeed.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> String {
        stdout_of(&mut self.command(&["sh", "-ec", script])).trim_end().into()
    }
}
