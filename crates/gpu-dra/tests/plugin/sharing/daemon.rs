//! The MPS pod, and a daemon as a claim's container finds it.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use serde_json::Value;
use testkit::{Device, Host, wait_until};

/// `gpu-dra mps`, which is killed when this is dropped.
pub struct MpsPod(Child);

impl MpsPod {
    pub fn start(host: &Host) -> Self {
        let mut command = host.command();
        command.args(["mps", "--unprivileged", "--volume-root"]).arg(host.state(""));
        let pod = Self(command.stderr(Stdio::null()).spawn().unwrap());
        let directory = ::mps::Directory::new(host.state("mps-daemons"), &host.path("root/proc"));
        wait_until("the MPS pod", || directory.is_supervised().unwrap());
        pod
    }
}

impl Drop for MpsPod {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Client {
    edits: Value,
}

impl Client {
    pub fn of(host: &Host, devices: &[Device]) -> Self {
        Self { edits: host.edits(devices).unwrap() }
    }

    /// The container's MPS environment variables, without their prefix.
    pub fn variables(&self) -> Vec<&str> {
        let all = self.edits["env"].as_array().unwrap().iter();
        all.filter_map(|variable| variable.as_str()?.strip_prefix("CUDA_MPS_")).collect()
    }

    /// The host directory that the container gets as its daemon's `pipe` or `shm`, and may write to.
    pub fn staged(&self, name: &str) -> PathBuf {
        let mut mounts = self.edits["mounts"].as_array().unwrap().iter();
        let mount = mounts.find(|mount| mount["containerPath"].as_str().unwrap().ends_with(name)).unwrap();
        assert_eq!(mount["options"][0], "rw");
        mount["hostPath"].as_str().unwrap().into()
    }

    /// Sends a command to the MPS daemon. Returns `None` if no daemon listens.
    pub fn ask(&self, command: &str) -> Option<String> {
        let mut socket = UnixStream::connect(self.staged("pipe").join("control")).ok()?;
        let mut answer = String::new();
        writeln!(socket, "{command}").and_then(|()| socket.read_to_string(&mut answer)).ok()?;
        Some(answer.trim().into())
    }

    /// The daemon's thread percentage, and its memory limit for the device with this ordinal.
    pub fn limits(&self, ordinal: usize) -> Option<String> {
        let threads = self.ask("get_default_active_thread_percentage")?;
        let memory = self.ask(&format!("get_default_device_pinned_mem_limit {ordinal}"))?;
        Some(format!("{threads} {memory}").trim().into())
    }

    /// The daemon's process ID.
    pub fn daemon(&self) -> Option<u32> {
        let file = self.staged("pipe").join("nvidia-cuda-mps-control.pid");
        fs::read_to_string(file).ok()?.parse().ok()
    }

    pub fn is_multi_user(&self) -> bool {
        self.words_of("cmdline").iter().any(|word| word == "-M")
    }

    /// The UUIDs that the daemon serves.
    pub fn served(&self) -> String {
        let variables = self.words_of("environ");
        variables.iter().find_map(|variable| variable.strip_prefix("CUDA_VISIBLE_DEVICES=")).unwrap().into()
    }

    fn words_of(&self, file: &str) -> Vec<String> {
        let text = fs::read_to_string(format!("/proc/{}/{file}", self.daemon().unwrap())).unwrap();
        text.split('\0').map(String::from).collect()
    }
}
