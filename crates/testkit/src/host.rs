//! One node's directories, and the plugin processes on it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use gpu_sim::{Hardware, Node};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{ApiServer, Claim, Kubelet, names_in, wait_for, wait_until};

/// The node's name.
pub const NODE: &str = "node-1";

const CLAIMS: &str = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims";

/// An allocation result of this driver on this node.
pub fn result(request: &str, device: &str) -> Value {
    json!({"request": request, "driver": "gpu.nvidia.com", "pool": NODE, "device": device})
}

/// A node in a temporary directory, and its cluster.
pub struct Host {
    /// The cluster.
    pub api: ApiServer,
    program: PathBuf,
    directory: TempDir,
}

impl Host {
    /// A node with no driver yet, for the plugin at `program`.
    pub fn bare(program: impl Into<PathBuf>) -> Self {
        // Not $TMPDIR, which may be too long for a socket's path.
        let host = Self {
            api: ApiServer::start(),
            program: program.into(),
            directory: TempDir::new_in("/tmp").unwrap(),
        };
        host.annotate(json!({}));
        fs::write(host.path("kubeconfig"), host.api.kubeconfig().to_string()).unwrap();
        host
    }

    /// Replaces the Node object's annotations.
    pub fn annotate(&self, annotations: Value) {
        let metadata = json!({"name": NODE, "uid": "node-uid", "annotations": annotations});
        self.api.put("/api/v1/nodes", json!({"kind": "Node", "apiVersion": "v1", "metadata": metadata}));
    }

    /// The Node object's labels.
    pub fn labels(&self) -> Value {
        self.api.get(&format!("/api/v1/nodes/{NODE}")).unwrap()["metadata"]["labels"].take()
    }

    /// Replaces them.
    pub fn label(&self, labels: Value) {
        let mut node = self.api.get(&format!("/api/v1/nodes/{NODE}")).unwrap();
        node["metadata"]["labels"] = labels;
        self.api.put("/api/v1/nodes", node);
    }

    /// Gives the node GPUs and a driver.
    pub fn install(&self, hardware: &Hardware) -> Node {
        Node::create(&self.path("root"), hardware).unwrap()
    }

    /// Its simulated hardware.
    pub fn sim(&self) -> Node {
        Node::open(&self.path("root")).unwrap()
    }

    /// The UUID of the GPU with this NVML index.
    pub fn uuid(&self, index: usize) -> String {
        self.sim().state().unwrap().gpus[index].uuid.clone()
    }

    /// Below the node's directory, which has `root`, `cdi`, `registry` and `plugins`.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Below the plugin's own directory.
    pub fn state(&self, name: &str) -> PathBuf {
        self.path("plugins/gpu.nvidia.com").join(name)
    }

    /// The program, set up for this node through its variables, so that flags can override them.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().env("NODE_NAME", NODE).envs(
            [
                ("KUBECONFIG", "kubeconfig"),
                ("DRIVER_ROOT_CTR_PATH", "root"),
                ("HOST_ROOT", "no-host-root"),
                ("PROC_ROOT", "root/proc"),
                ("SYS_ROOT", "root/sys"),
                ("CDI_ROOT", "cdi"),
                ("KUBELET_REGISTRAR_DIRECTORY_PATH", "registry"),
                ("KUBELET_PLUGINS_DIRECTORY_PATH", "plugins"),
            ]
            .map(|(variable, name)| (variable, self.path(name))),
        );
        command
    }

    /// Starts a plugin, which the kubelet has not noticed yet.
    pub fn spawn(&self, flags: &[&str]) -> Plugin {
        let before = names_in(self.path("registry"));
        let (_, log) =
            tempfile::Builder::new().suffix(".log").tempfile_in(self.path("")).unwrap().keep().unwrap();
        let process =
            self.command().arg("plugin").args(flags).stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut plugin = Plugin { process, log, socket: PathBuf::new() };
        let new_socket = || {
            assert_eq!(plugin.process.try_wait().unwrap(), None, "the plugin has exited");
            let new = names_in(self.path("registry")).into_iter().find(|name| !before.contains(name))?;
            Some(self.path("registry").join(new))
                .filter(|socket| std::os::unix::net::UnixStream::connect(socket).is_ok())
        };
        plugin.socket = wait_for("the registration socket", new_socket, Option::is_some).unwrap();
        plugin
    }

    /// Starts a plugin and registers it.
    pub fn start(&self, flags: &[&str]) -> (Plugin, Kubelet) {
        let plugin = self.spawn(flags);
        let kubelet = plugin.register();
        (plugin, kubelet)
    }

    /// The published devices. `None` while there is no slice.
    pub fn devices(&self) -> Option<Vec<Value>> {
        let slices = Some(self.api.slices()).filter(|slices| !slices.is_empty())?;
        Some(
            slices
                .iter()
                .flat_map(|slice| slice["spec"]["devices"].as_array().cloned().unwrap_or_default())
                .collect(),
        )
    }

    /// Waits until exactly these devices are published.
    #[track_caller]
    pub fn wait_for_devices(&self, names: &[&str]) -> Vec<Value> {
        let are_those = |devices: &Vec<Value>| devices.iter().map(|device| &device["name"]).eq(names);
        wait_for(&format!("the devices {names:?}"), || self.devices(), |d| d.as_ref().is_some_and(are_those))
            .unwrap()
    }

    /// A claim to which the scheduler gave these devices, for the request `gpu`.
    pub fn claim(&self, name: &str, devices: &[&str]) -> Claim {
        self.claim_with(
            name,
            json!({"results": devices.iter().map(|d| result("gpu", d)).collect::<Vec<_>>()}),
        )
    }

    /// A claim with this `status.allocation.devices`, or with no allocation for `null`.
    pub fn claim_with(&self, name: &str, devices: Value) -> Claim {
        let claim = Claim { namespace: "default".into(), name: name.into(), uid: format!("uid-{name}") };
        let status = if devices.is_null() { json!({}) } else { json!({"allocation": {"devices": devices}}) };
        let object = json!({"metadata": {"name": name, "namespace": "default", "uid": claim.uid}, "spec": {}, "status": status});
        self.api.put(CLAIMS, object);
        claim
    }

    /// Deletes a claim from the API server.
    pub fn delete_claim(&self, claim: &Claim) {
        self.api.delete(&format!("{CLAIMS}/{}", claim.name));
    }

    /// Waits for an Event with this text.
    #[track_caller]
    pub fn wait_for_event(&self, text: &str) {
        wait_for(
            &format!("an Event with {text:?}"),
            || self.api.events(),
            |notes| notes.iter().any(|note| note.contains(text)),
        );
    }

    /// Every JSON spec in the CDI directory.
    pub fn specs(&self) -> Vec<Value> {
        let names = names_in(self.path("cdi")).into_iter().filter(|name| name.ends_with(".json"));
        names
            .filter_map(|name| serde_json::from_slice(&fs::read(self.path("cdi").join(name)).ok()?).ok())
            .collect()
    }

    /// The edits that a runtime would make for these devices, list by list. `None` if an ID does not resolve.
    pub fn edits(&self, devices: &[crate::Device]) -> Option<Value> {
        let (specs, mut used, mut merged) = (self.specs(), Vec::new(), serde_json::Map::new());
        for id in devices.iter().flat_map(|device| &device.cdi_ids) {
            let (kind, name) = id.split_once('=')?;
            let (spec, device) = specs.iter().filter(|spec| spec["kind"] == kind).find_map(|spec| {
                Some((spec, spec["devices"].as_array()?.iter().find(|device| device["name"] == name)?))
            })?;
            let shared = (!used.contains(&spec)).then_some(spec);
            used.push(spec);
            for (key, list) in
                shared.into_iter().chain([device]).flat_map(|o| o["containerEdits"].as_object()).flatten()
            {
                merged.entry(key).or_insert(json!([])).as_array_mut()?.extend(list.as_array()?.clone());
            }
        }
        Some(merged.into())
    }

    /// Whatever on disk belongs to a claim: specs, records and index entries.
    pub fn claim_files(&self) -> Vec<String> {
        let holders = names_in(self.state("holders"))
            .into_iter()
            .flat_map(|gpu| names_in(self.state("holders").join(gpu)));
        let specs = names_in(self.path("cdi")).into_iter().filter(|name| name.contains("claim"));
        specs.chain(names_in(self.state("claims"))).chain(holders).collect()
    }
}

/// A plugin process, which is killed when this is dropped.
pub struct Plugin {
    process: Child,
    log: PathBuf,
    socket: PathBuf,
}

impl Plugin {
    /// Does the kubelet's handshake.
    pub fn register(&self) -> Kubelet {
        Kubelet::register(&self.socket)
    }

    /// Its process ID.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// What it has logged.
    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// Waits for a text in its log, and returns the log.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        wait_for(&format!("{text:?} in the log"), || self.log(), |log| log.contains(text))
    }

    /// Stops it as the kubelet does, and checks that it ends well.
    pub fn terminate(mut self) {
        let process = rustix::process::Pid::from_child(&self.process);
        rustix::process::kill_process(process, rustix::process::Signal::TERM).unwrap();
        wait_until("the plugin's exit", || self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success());
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
        if std::thread::panicking() {
            eprintln!("the plugin's log:\n{}", self.log());
        }
    }
}
