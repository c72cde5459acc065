//! The cluster that `hack/cluster up` started, with the chart installed.

use std::io::Write;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::{Value, json};
use testkit::{stdout_of, wait_for};

use crate::{program, repository};

/// Eight simulated H100s.
pub const SIMULATED: &str = "--set simulation.enabled=true";

/// One test's turn at the cluster. Commands are shell lines, run on the node from the repository's root.
pub struct Cluster {
    /// The flags of the release that is installed.
    installed: MutexGuard<'static, Option<String>>,
}

impl Cluster {
    /// A cluster with no workload and no release.
    pub fn empty() -> Self {
        let mut cluster = Self::take_turn();
        cluster.uninstall();
        cluster
    }

    /// A cluster with no workload, and a ready plugin that was installed with these Helm flags.
    pub fn with(flags: &str) -> Self {
        let mut cluster = Self::take_turn();
        if cluster.installed.as_deref() != Some(flags) {
            cluster.uninstall();
            cluster.install(flags);
        }
        cluster
    }

    fn take_turn() -> Self {
        static INSTALLED: Mutex<Option<String>> = Mutex::new(None);
        let cluster = Self { installed: INSTALLED.lock().unwrap_or_else(PoisonError::into_inner) };
        cluster.delete_workloads();
        cluster
    }

    /// Installs or upgrades the release, and waits until one new plugin pod is all that is left.
    pub fn install(&mut self, flags: &str) {
        self.start_install(flags);
        self.run("kubectl -n gpu-dra rollout status daemonset/gpu-dra-kubelet-plugin --timeout=3m");
        self.wait_for("kubectl -n gpu-dra get pods -o name", |pods| {
            pods.matches("kubelet-plugin").count() == 1
        });
        *self.installed = Some(flags.into());
    }

    /// Installs or upgrades the release, and waits for nothing.
    pub fn start_install(&mut self, flags: &str) {
        *self.installed = None;
        self.run(&format!(
            "helm upgrade --install gpu-dra charts/gpu-dra -n gpu-dra --create-namespace {flags}"
        ));
    }

    /// Installs the last release's chart and image, and waits until its pods are ready.
    pub fn install_earlier_release(&mut self, flags: &str) {
        let release = stdout_of(&mut Command::new(repository("hack/earlier-release")));
        *self.installed = None;
        self.run(&format!(
            "helm install gpu-dra {}/charts/gpu-dra -n gpu-dra --create-namespace --wait=legacy \
             --set image.repository=gpu-dra-earlier {flags}",
            release.trim_end()
        ));
    }

    /// Has the next test install the release anew, since this one changes it by itself.
    pub fn forget_release(&mut self) {
        *self.installed = None;
    }

    /// A `kubectl` with the token that the kubelet gave to the plugin's pod. It passes admission, and changes nothing.
    pub fn kubectl_as_plugin(&self) -> String {
        let uid = self.run("kubectl -n gpu-dra get pods -l gpu-dra-component=kubelet-plugin -o jsonpath={.items[0].metadata.uid}");
        format!(
            "kubectl --token $(cat /var/lib/kubelet/pods/{uid}/volumes/*projected/*/token) --dry-run=server"
        )
    }

    /// Has a pod's container end, and waits until it runs again.
    pub fn restart_container(&self, pod: &str) {
        let id = format!(
            "kubectl get pod {pod} -o jsonpath='{{.status.containerStatuses[0].state.running.startedAt}} {{.status.containerStatuses[0].restartCount}}'"
        );
        let before = self.wait_for(&id, |status| !status.starts_with(' '));
        self.command(&format!("kubectl exec {pod} -- kill 1")).output().unwrap();
        self.wait_for(&id, |status| !status.starts_with(' ') && status != before);
    }

    /// Removes the release and what it left on the node.
    pub fn uninstall(&mut self) {
        *self.installed = None;
        self.run("helm uninstall gpu-dra -n gpu-dra --ignore-not-found --no-hooks; kubectl -n gpu-dra delete jobs --all");
        self.wait_for("kubectl -n gpu-dra get pods -o name", str::is_empty);
        self.run("kubectl annotate node node-1 gpu.nvidia.com/mig-layout-; kubectl uncordon node-1
             findmnt -rno TARGET | grep /var/lib/gpu-dra/mps-daemons/ | xargs -r umount --lazy
             kubectl delete resourceslices --all; rm -rf /var/run/cdi/* /var/lib/gpu-dra/* /var/lib/gpu-sim/*");
    }

    /// Deletes the tests' pods and claims, and waits until they are gone.
    pub fn delete_workloads(&self) {
        self.run(
            "kubectl delete -A --field-selector metadata.namespace!=gpu-dra --timeout=3m \
             jobs,pods,resourceclaimtemplates,resourceclaims",
        );
    }

    /// A shell line, not yet run.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(repository("hack/cluster"));
        command.current_dir(repository("")).args(["exec", "sh", "-ec", line]);
        command
    }

    /// Runs a shell line that must succeed, on any of the nodes.
    #[track_caller]
    pub fn run_on(&self, node: &str, line: &str) -> String {
        stdout_of(self.command(line).env("ON_NODE", node)).trim_end().into()
    }

    /// Runs a command of `hack/cluster` for a node, such as `stop-node`.
    pub fn control(&self, node: &str, command: &str) {
        stdout_of(Command::new(repository("hack/cluster")).arg(command).env("ON_NODE", node));
    }

    /// Runs a shell line that must succeed.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        stdout_of(&mut self.command(line)).trim_end().into()
    }

    /// Repeats a shell line, which may fail, until its output is as wanted.
    #[track_caller]
    pub fn wait_for(&self, line: &str, wanted: impl Fn(&str) -> bool) -> String {
        let output = || {
            let output = self.command(line).output().ok().filter(|output| output.status.success())?;
            Some(String::from_utf8_lossy(&output.stdout).trim_end().to_owned())
        };
        wait_for(line, output, |output| output.as_deref().is_some_and(&wanted)).unwrap()
    }

    /// Waits for a text in the plugin's log.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) -> String {
        self.wait_for("kubectl -n gpu-dra logs daemonset/gpu-dra-kubelet-plugin", |log| log.contains(text))
    }

    /// What `kubectl get` gives for these arguments.
    pub fn get(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("kubectl get {arguments} -o json"))).unwrap()
    }

    /// Applies an object.
    pub fn apply(&self, object: &Value) {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        write!(file, "{object}").unwrap();
        self.run(&format!("kubectl apply -f {}", file.path().display()));
    }

    /// Whether a feature gate is on, by a flag or by default.
    pub fn has_gate(&self, gate: &str) -> bool {
        self.run(&format!(
            r#"kubectl get --raw /metrics | grep '^kubernetes_feature_enabled{{name="{gate}"'"#
        ))
        .ends_with(" 1")
    }

    /// The minor and the patch of its version.
    pub fn version(&self) -> (u32, u32) {
        let version: Value = serde_json::from_str(&self.run("kubectl get --raw /version")).unwrap();
        let number = |place| {
            version["gitVersion"].as_str().unwrap().split(['.', '-', '+']).nth(place).unwrap().parse()
        };
        (number(1).unwrap(), number(2).unwrap())
    }

    /// The devices that are published now, IMEX channels included.
    pub fn published(&self) -> Vec<Value> {
        devices_in(&self.get("resourceslices"))
    }

    /// Waits until there is a slice and this many devices are published, and returns them.
    pub fn devices(&self, count: usize) -> Vec<Value> {
        let is_it = |slices: &Value| !slices["items"][0].is_null() && devices_in(slices).len() == count;
        devices_in(&wait_for("the devices", || self.get("resourceslices"), is_it))
    }

    /// The plugin's metrics, as an administrator's token gets them.
    pub fn metrics(&self) -> String {
        let admin = "kubectl create serviceaccount admin --dry-run=client -o yaml | kubectl apply -f - >/dev/null
            kubectl create clusterrolebinding admin --clusterrole cluster-admin --serviceaccount default:admin \
                --dry-run=client -o yaml | kubectl apply -f - >/dev/null";
        let scrape = self.scrape("--insecure-skip-tls-verify --token $(kubectl create token admin)");
        self.wait_for(&format!("{admin}\n{scrape}"), |_| true)
    }

    /// The shell line that reads the plugin's TLS port, with these flags for `kubectl`.
    pub fn scrape(&self, flags: &str) -> String {
        let address =
            self.run("kubectl -n gpu-dra get pods -l gpu-dra-component=kubelet-plugin -o jsonpath={..podIP}");
        format!("kubectl --kubeconfig /dev/null --server https://{address}:8443 {flags} get --raw /metrics")
    }

    /// Runs a command of `gpu-sim` on the node's simulated hardware.
    #[track_caller]
    pub fn simulate(&self, command: &str, arguments: &str) -> String {
        self.run(&format!("{} {command} /var/lib/gpu-sim {arguments}", program("gpu-sim").display()))
    }

    /// Waits until the claims with `name` in theirs have devices in their status, and returns the data of those.
    #[track_caller]
    pub fn reported(&self, name: &str) -> Vec<Value> {
        let look = || {
            let claims = self.get("resourceclaims -A")["items"].as_array().unwrap().clone();
            let named =
                claims.iter().filter(|claim| claim["metadata"]["name"].as_str().unwrap().contains(name));
            let devices: Option<Vec<_>> =
                named.map(|claim| claim["status"]["devices"].as_array().cloned()).collect();
            devices.unwrap_or_default().concat()
        };
        let devices = wait_for("the claims' status", look, |devices| !devices.is_empty());
        devices.iter().map(|device| device["data"].clone()).collect()
    }

    /// Starts a pod with a claim of its own for one GPU. `change` may alter the pod's spec.
    pub fn start_pod(&self, name: &str, change: impl FnOnce(&mut Value)) {
        let request = json!({"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}});
        let template = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate",
            "metadata": {"name": "gpu"}, "spec": {"spec": {"devices": {"requests": [request]}}}});
        let mut spec = json!({
            "resourceClaims": [{"name": "gpu", "resourceClaimTemplateName": "gpu"}],
            "containers": [{"name": "main", "image": "debian:stable-slim", "resources": {"claims": [{"name": "gpu"}]}}],
        });
        change(&mut spec);
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [template, pod]}));
    }

    /// Runs a script in a container, once that runs. `target` is as for `kubectl exec`: `a -c main`.
    #[track_caller]
    pub fn exec(&self, target: &str, script: &str) -> String {
        self.wait_for(&format!("kubectl exec {target} -- true"), str::is_empty);
        stdout_of(self.command(&format!("kubectl exec {target} -- sh -ec \"$0\"")).arg(script))
            .trim_end()
            .into()
    }

    /// The UUIDs that `nvidia-smi -L` lists in a container, sorted.
    #[track_caller]
    pub fn uuids_in(&self, target: &str) -> Vec<String> {
        let listing = self.exec(target, "nvidia-smi -L");
        let mut uuids: Vec<String> = listing
            .lines()
            .map(|line| line.rsplit(' ').next().unwrap().trim_end_matches(')').into())
            .collect();
        uuids.sort();
        uuids
    }

    /// Restarts the kubelet, containerd or kube-apiserver.
    pub fn restart(&self, component: &str) {
        stdout_of(Command::new(repository("hack/cluster")).args(["restart", component]));
    }

    /// Checks that the node keeps nothing of any claim.
    #[track_caller]
    pub fn assert_no_claim_is_left(&self) {
        let state = "/var/lib/kubelet/plugins/gpu.nvidia.com";
        assert_eq!(
            self.run(&format!(
                "find {state}/claims {state}/holders {state}/settings -type f; find /var/run/cdi -name '*claim*'
                 find /var/lib/gpu-dra -path '*/mps-daemons/*/*'; pgrep -a nvidia-cuda-mps || true"
            )),
            ""
        );
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            *self.installed = None;
            let report = "kubectl get pods,resourceclaims -A; kubectl get events -A --sort-by=.lastTimestamp | tail -20; \
                          kubectl -n gpu-dra logs daemonset/gpu-dra-kubelet-plugin --all-containers --tail=30";
            eprintln!("{}", String::from_utf8_lossy(&self.command(report).output().unwrap().stdout));
        }
    }
}

fn devices_in(slices: &Value) -> Vec<Value> {
    let slices = slices["items"].as_array().into_iter().flatten();
    slices.flat_map(|slice| slice["spec"]["devices"].as_array().cloned().unwrap_or_default()).collect()
}
