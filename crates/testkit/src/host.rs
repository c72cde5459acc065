//! One node's directories, and the plugin processes on it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use gpu_sim::{Hardware, Node};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::files::names_in;
use crate::names::NODE;
use crate::wait::wait_for;
use crate::{ApiServer, Claim, Kubelet, Plugin};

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
        fs::create_dir_all(host.path("host/proc")).unwrap();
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
        self.node()["metadata"]["labels"].take()
    }

    /// Replaces them.
    pub fn label(&self, labels: Value) {
        let mut node = self.node();
        node["metadata"]["labels"] = labels;
        self.api.put("/api/v1/nodes", node);
    }

    /// The Node object.
    pub fn node(&self) -> Value {
        self.api.get(&format!("/api/v1/nodes/{NODE}")).unwrap()
    }

    /// Runs the node's own `nvidia-smi`, as an administrator would.
    pub fn nvidia_smi(&self, arguments: &[&str]) -> std::process::Output {
        let libraries = self.path(format!("root/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
        Command::new(self.path("root/usr/bin/nvidia-smi"))
            .args(arguments)
            .env("LD_LIBRARY_PATH", libraries)
            .output()
            .unwrap()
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
    /// A prepare does not wait for a held device.
    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.env_clear().env("NODE_NAME", NODE).env("DEVICE_WAIT_TIME", "0").envs(
            [
                ("KUBECONFIG", "kubeconfig"),
                ("DRIVER_ROOT_CTR_PATH", "root"),
                ("HOST_ROOT", "host"),
                ("PROC_ROOT", "root/proc"),
                ("SYS_ROOT", "root/sys"),
                ("KMSG_PATH", "root/dev/kmsg"),
                ("CDI_ROOT", "cdi"),
                ("IMEX_DIRECTORY", "imex"),
                ("KUBELET_REGISTRAR_DIRECTORY_PATH", "registry"),
                ("KUBELET_PLUGINS_DIRECTORY_PATH", "plugins"),
            ]
            .map(|(variable, name)| (variable, self.path(name))),
        );
        let sysfs = self.path("root").join(gpu_sim::SYSFS_LIBRARY);
        if sysfs.exists() {
            command.env("LD_PRELOAD", sysfs).env("GPU_SIM_KILL_AFTER", self.path("kill-after"));
        }
        command
    }

    /// Has the plugin killed after this many more writes to the PCI bus. Returns how many were left of the last count.
    pub fn kill_after_writes(&self, count: u32) -> u32 {
        let left = fs::read_to_string(self.path("kill-after")).map_or(0, |text| text.parse().unwrap());
        fs::write(self.path("kill-after"), count.to_string()).unwrap();
        left
    }

    /// Starts a plugin, which the kubelet has not noticed yet.
    pub fn spawn(&self, flags: &[&str]) -> Plugin {
        let mut plugin = self.launch(flags);
        plugin.wait_for_socket();
        plugin
    }

    /// The same, without waiting for its socket.
    pub fn launch(&self, flags: &[&str]) -> Plugin {
        Plugin::launch(self.command().arg("plugin").args(flags), &self.path(""), &self.path("registry"))
    }

    /// Has later plugins run another program, as after an upgrade.
    pub fn switch_to(&mut self, program: impl Into<PathBuf>) {
        self.program = program.into();
    }

    /// Starts a plugin and registers it.
    pub fn start(&self, flags: &[&str]) -> (Plugin, Kubelet) {
        let plugin = self.spawn(flags);
        let kubelet = plugin.register();
        (plugin, kubelet)
    }

    /// The published devices. `None` while there is no slice, or a scheduler would find the pool incomplete.
    pub fn devices(&self) -> Option<Vec<Value>> {
        let slices = self.api.slices();
        let pool = &slices.first()?["spec"]["pool"];
        let is_complete = slices.iter().all(|slice| slice["spec"]["pool"] == *pool);
        (is_complete && pool["resourceSliceCount"] == slices.len()).then_some(())?;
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

    /// Has the kubelet's own state show this pod on the claim, of which it does not tell the plugin.
    pub fn give_to_later_pod(&self, claim: &Claim, pods: &[&Pod]) {
        let pods = Value::from_iter(pods.iter().map(|pod| (&pod.uid, json!({}))));
        let entry = json!({"ClaimUID": claim.uid, "ClaimName": claim.name, "Namespace": claim.namespace, "PodUIDs": pods});
        let state = json!({"Data": json!({"ClaimInfoStateList": [entry]}).to_string(), "Checksum": 1});
        crate::write(
            self.path("host").join(self.path("dra_manager_state").strip_prefix("/").unwrap()),
            state.to_string(),
        );
    }

    /// Changes a claim in the API server.
    pub fn edit_claim(&self, claim: &Claim, change: impl FnOnce(&mut Value)) {
        let mut object = self.api.get(&format!("{CLAIMS}/{}", claim.name)).unwrap();
        change(&mut object);
        self.api.put(CLAIMS, object);
    }

    /// Reserves a claim for a new pod that has a process on the host.
    pub fn run_pod(&self, claim: &Claim) -> Pod {
        let pod = self.start_process();
        let user = json!({"resource": "pods", "name": format!("{}-pod", claim.name), "uid": pod.uid});
        self.edit_claim(claim, |object| object["status"]["reservedFor"] = json!([user]));
        pod
    }

    /// Adds a process of a new pod to the host's `/proc`.
    pub fn start_process(&self) -> Pod {
        static NEXT: AtomicU32 = AtomicU32::new(1000);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let pod = Pod {
            uid: format!("00000000-0000-0000-0000-{id:012}"),
            process: self.path(format!("host/proc/{id}")),
        };
        crate::write(pod.process.join("cgroup"), format!("0::/kubepods/besteffort/pod{}/main\n", pod.uid));
        pod
    }

    /// Adds a process of a new pod whose name the kubelet's log directory shows.
    pub fn start_named_process(&self, namespace: &str, pod_name: &str, program: &str) -> Pod {
        let pod = self.start_process();
        crate::write(pod.process.join("comm"), format!("{program}\n"));
        fs::create_dir_all(self.path(format!("host/var/log/pods/{namespace}_{pod_name}_{}", pod.uid)))
            .unwrap();
        pod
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

    /// Whatever on disk belongs to a claim: specs, records, pending releases and index entries.
    pub fn claim_files(&self) -> Vec<String> {
        let holders = names_in(self.state("holders"))
            .into_iter()
            .flat_map(|gpu| names_in(self.state("holders").join(gpu)));
        let specs = names_in(self.path("cdi")).into_iter().filter(|name| name.contains("claim"));
        specs
            .chain(["claims", "ended"].into_iter().flat_map(|name| names_in(self.state(name))))
            .chain(holders)
            .collect()
    }
}

/// A pod whose containers run until this is dropped.
pub struct Pod {
    /// Its UID.
    pub uid: String,
    /// Its process's directory in the host's `/proc`.
    pub process: PathBuf,
}

impl Pod {
    /// The ID of its process.
    pub fn pid(&self) -> u32 {
        self.process.file_name().unwrap().to_str().unwrap().parse().unwrap()
    }
}

impl Drop for Pod {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.process);
    }
}
