//! Cgroups below the test's own, and processes in them that open devices.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use device_cgroup::{Cgroup, Device, Guard, Hierarchy, Kind, Mode, Policy, Rules};
use rustix::fs::{CWD, FileType, makedev, mknodat};
use tempfile::TempDir;
use testkit::wait_until;

/// Reserved for local use, so no driver has it.
pub const MAJOR: u32 = 60;
pub const GPUS: [Device; 3] =
    [Device::character(MAJOR, 0), Device::character(MAJOR, 1), Device::character(MAJOR, 2)];
pub const CONTROL: Device = Device::character(MAJOR, 255);
/// No minors.
pub const NONE: [u32; 0] = [];

/// Answers each path on its input with the error of opening it.
pub const PROBE_SCRIPT: &str = r#"while read -r node; do true 2>&1 <"$node" && echo opened; done"#;

pub fn policy(mode: Mode) -> Policy {
    Policy {
        mode,
        guards: vec![Guard::Major { kind: Kind::Character, major: MAJOR, except: vec![CONTROL.minor] }],
    }
}

/// A new cgroup, which goes away with all below it, and a directory for device nodes.
pub struct Tree {
    pub root: Cgroup,
    nodes: TempDir,
}

impl Tree {
    pub fn new() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let pid = std::process::id();
        let own = Hierarchy::find("/").unwrap().cgroup_of(pid).unwrap().unwrap();
        let root = own.join(format!("gpu-dra-rules-{pid}-{}", COUNT.fetch_add(1, Ordering::Relaxed)));
        fs::create_dir(root.path()).unwrap();
        // /tmp is often mounted nodev.
        Self { root, nodes: tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap() }
    }

    pub fn install(&self, mode: Mode) -> Rules {
        Rules::install(&self.root, &policy(mode)).unwrap()
    }

    /// A cgroup below the root, made if need be.
    pub fn cgroup(&self, path: &str) -> Cgroup {
        let cgroup = self.root.join(path);
        fs::create_dir_all(cgroup.path()).unwrap();
        cgroup
    }

    pub fn nodes(&self) -> &Path {
        self.nodes.path()
    }

    pub fn probe(&self, cgroup: &Cgroup) -> Probe {
        let probe = self.probe_with(Command::new("sh").args(["-c", PROBE_SCRIPT]).env("LC_ALL", "C"));
        fs::write(cgroup.path().join("cgroup.procs"), probe.pid().to_string()).unwrap();
        probe
    }

    /// For a command that runs [`PROBE_SCRIPT`] and sees [`Tree::nodes`].
    pub fn probe_with(&self, command: &mut Command) -> Probe {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Probe { answers: BufReader::new(process.stdout.take().unwrap()), process, nodes: self.nodes().into() }
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        remove(&self.root);
    }
}

/// Removes a cgroup and those below it. One stays busy for a moment after its last process.
pub fn remove(cgroup: &Cgroup) {
    wait_until("the cgroups to be removed", || {
        let mut find = Command::new("find");
        find.arg(cgroup.path()).args(["-depth", "-type", "d", "-delete"]).output().unwrap();
        !cgroup.path().exists()
    });
}

pub struct Probe {
    process: Child,
    answers: BufReader<ChildStdout>,
    nodes: PathBuf,
}

impl Probe {
    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn may_open(&mut self, device: Device) -> bool {
        let node = self.nodes.join(device.to_string());
        if !node.exists() {
            let kind =
                if device.kind == Kind::Block { FileType::BlockDevice } else { FileType::CharacterDevice };
            mknodat(CWD, &node, kind, 0o666.into(), makedev(device.major, device.minor)).unwrap();
        }
        let question = format!("{}\n", node.display());
        self.process.stdin.as_ref().unwrap().write_all(question.as_bytes()).unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        match answer.trim_end().rsplit(": ").next() {
            Some("No such device or address") => true,
            Some("Operation not permitted") => false,
            _ => panic!("opening {device} gave {answer:?}"),
        }
    }

    /// The minors of the [`GPUS`] that it may open.
    pub fn gpus(&mut self) -> Vec<u32> {
        GPUS.into_iter().filter(|gpu| self.may_open(*gpu)).map(|gpu| gpu.minor).collect()
    }
}

impl Drop for Probe {
    /// Waiting closes its input, which ends it.
    fn drop(&mut self) {
        self.process.wait().unwrap();
    }
}
