//! The client side and the supervisor together. The supervisor runs in its own process, with the simulator's
//! MPS programs.

#![allow(clippy::unwrap_used)]

mod faults;
mod lifecycle;

use std::io::Write;
use std::num::NonZeroU64;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use driver_volume::{Search, Store};
use gpu_sim::{Hardware, Node};
use mps::{DaemonSpec, Device, Directory, Options, Status};
use rustix::process::{Pid, Signal};
use tempfile::TempDir;

const TIMEOUT: Duration = Duration::from_secs(60);
const ROOT: &str = "MPS_TEST_ROOT";

struct Host {
    node: Node,
    mps: Directory,
    /// For the first GPU.
    daemon: DaemonSpec,
    root: TempDir,
}

/// Killed when dropped.
struct Supervisor(Child);

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn directory_in(root: &Path) -> Directory {
    Directory::new(root.join("mps"), &root.join("node/proc"))
}

#[test]
#[ignore = "is the other tests' supervisor process"]
fn supervisor() {
    let Some(root) = std::env::var_os(ROOT) else { return };
    let (probe_every, answer_within) = (Duration::from_millis(200), Duration::from_secs(3));
    let options = Options { privileged: false, probe_every, answer_within, ..Options::default() };
    let Err(error) = mps::supervise(&directory_in(root.as_ref()), options);
    panic!("{error}");
}

impl Host {
    fn with_driver(version: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        let hardware =
            Hardware { driver_version: version.parse().unwrap(), ..Hardware::new("h100", 2).unwrap() };
        let node = Node::create(&root.path().join("node"), &hardware).unwrap();
        let driver = Search::new(node.root()).find().unwrap();
        let daemon = DaemonSpec {
            volume: Store::open(root.path().join("volumes")).unwrap().build(&driver).unwrap().path().into(),
            devices: vec![Device {
                uuid: node.state().unwrap().gpus[0].uuid.clone(),
                memory_limit_mib: NonZeroU64::new(2500),
            }],
            thread_percentage: Some(40),
            multi_user: false,
            shm_mib: NonZeroU64::MIN,
            nodes: Vec::new(),
        };
        Self { node, mps: directory_in(root.path()), daemon, root }
    }

    fn new() -> Self {
        Self::with_driver(gpu_sim::DEFAULT_DRIVER)
    }

    fn supervise(&self) -> Supervisor {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--ignored", "--exact", "supervisor"]).env(ROOT, self.root.path());
        Supervisor(command.stdout(Stdio::null()).spawn().unwrap())
    }

    #[track_caller]
    fn start(&self, id: &str, daemon: &DaemonSpec) {
        self.mps.want(id, daemon).unwrap();
        self.await_status(id, &Status::Ready);
    }

    #[track_caller]
    fn await_status(&self, id: &str, wanted: &Status) {
        eventually(|| self.mps.status(id).unwrap(), |status| status == wanted);
    }

    #[track_caller]
    fn await_failure(&self, id: &str, part: &str) {
        eventually(
            || self.mps.status(id).unwrap(),
            |status| matches!(status, Status::Failed(why) if why.contains(part)),
        );
    }

    fn end(&self, id: &str) {
        self.mps.withdraw(id).unwrap();
        self.mps.wait_until_gone(id, TIMEOUT).unwrap();
    }

    /// The daemon's answer to a command.
    fn ask(&self, id: &str, line: &str) -> String {
        let mut command = Command::new(self.daemon.volume.join("bin/nvidia-cuda-mps-control"));
        command.env("CUDA_MPS_PIPE_DIRECTORY", self.mps.pipe_directory(id).unwrap());
        let mut client = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(client.stdin.take().unwrap(), "{line}").unwrap();
        String::from_utf8(client.wait_with_output().unwrap().stdout).unwrap().trim().into()
    }

    fn control_pid(&self, id: &str) -> Option<i32> {
        let file = self.mps.pipe_directory(id).unwrap().join("nvidia-cuda-mps-control.pid");
        std::fs::read_to_string(file).ok()?.parse().ok()
    }

    /// The control daemon and its server.
    fn pids(&self, id: &str) -> [i32; 2] {
        [self.control_pid(id).unwrap(), self.ask(id, "get_server_list").parse().unwrap()]
    }

    #[track_caller]
    fn await_restart(&self, id: &str, earlier: i32) {
        eventually(|| self.control_pid(id), |pid| pid.is_some_and(|pid| pid != earlier));
        self.await_status(id, &Status::Ready);
    }
}

fn signal(pid: i32, signal: Signal) {
    rustix::process::kill_process(Pid::from_raw(pid).unwrap(), signal).unwrap();
}

fn is_alive(pid: i32) -> bool {
    std::fs::read_link(format!("/proc/{pid}/exe")).is_ok()
}

#[track_caller]
fn eventually<T: std::fmt::Debug>(observe: impl Fn() -> T, is_right: impl Fn(&T) -> bool) {
    let start = Instant::now();
    loop {
        let seen = observe();
        if is_right(&seen) {
            return;
        }
        assert!(start.elapsed() < TIMEOUT, "still {seen:?}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
