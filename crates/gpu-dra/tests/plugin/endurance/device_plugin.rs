//! A device plugin that comes, restarts and goes.

use std::fs;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use serde_json::json;
use testkit::Host;

/// The kubelet forgets the device plugin when this is dropped.
pub struct DevicePlugin {
    /// The index of the GPU that it hands out.
    pub gpu: usize,
    directory: PathBuf,
    socket: Option<UnixListener>,
}

impl DevicePlugin {
    pub fn start(host: &Host, gpu: usize) -> Self {
        let directory = host.path("host/var/lib/kubelet/device-plugins");
        let checkpoint = json!({"Data": {"RegisteredDevices": {"nvidia.com/gpu": [host.uuid(gpu)]}}});
        testkit::write(directory.join("new"), checkpoint.to_string());
        fs::rename(directory.join("new"), directory.join("kubelet_internal_checkpoint")).unwrap();
        let mut plugin = Self { gpu, directory, socket: None };
        plugin.stop_or_resume();
        plugin
    }

    pub fn stop_or_resume(&mut self) {
        let path = self.directory.join("nvidia-gpu.sock");
        match self.socket.take() {
            Some(_) => fs::remove_file(path).unwrap(),
            None => self.socket = Some(UnixListener::bind(path).unwrap()),
        }
    }
}

impl Drop for DevicePlugin {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
    }
}
