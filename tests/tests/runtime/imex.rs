//! The plugin, the IMEX pod's supervisor and the simulated `nvidia-imex`, on loopback addresses. The tests play the
//! controller.

use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use e2e::{program, with_own_mounts};
use gpu_sim::Hardware;
use model::domains::Clique;
use serde_json::{Value, json};
use testkit::domains::{self, wait_for_problem, wait_for_report, wait_until_ready};
use testkit::{Claim, Host, Kubelet, NODE, Plugin, assert_has, wait_for, wait_until};

/// A pod's own `/dev` and `/run`, with the host's directory for the daemon's recovery file.
const POD: &str = r#"mount -t tmpfs tmpfs /dev; mknod -m 666 /dev/null c 1 3
mount -t tmpfs tmpfs /run; mkdir -p /run/nvidia-imex "$1/recovery"; mount --bind "$1/recovery" /run/nvidia-imex
exec "$2" imex-daemon --imex-directory "$1" --pod-ip "$3" --pod-uid own $4"#;

struct Node {
    plugin: Option<(Plugin, Kubelet)>,
    pod: Option<Plugin>,
    address: String,
    clique: String,
    host: Host,
}

fn new_address() -> String {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let [.., high, low] = std::process::id().to_be_bytes();
    format!("127.{}.{low}.{}", high | 1, NEXT.fetch_add(1, Ordering::Relaxed))
}

impl Node {
    /// A node with its plugin, but no IMEX pod yet.
    fn new(clique: u32) -> Self {
        let host = Host::bare(program("gpu-dra"));
        host.install(&Hardware::new("gb200", 1).unwrap())
            .update(|state| state.fabric.clique = clique)
            .unwrap();
        domains::assign(&host, 1536, "a", Value::Null);
        let clique = format!("00000000-0000-0000-0000-000000000001.{clique}");
        Self { plugin: Some(domains::start(&host, &[])), pod: None, address: new_address(), clique, host }
    }

    /// A ready node that is alone in its clique.
    fn ready() -> Self {
        let mut node = Self::new(1);
        node.start_pod("");
        node.list(0, &[]);
        wait_until_ready(&node.host);
        node
    }

    fn start_pod(&mut self, flags: &str) {
        self.stop_pod();
        let mut command = with_own_mounts(POD);
        command.arg(self.host.path("imex")).arg(program("gpu-dra")).args([&self.address, flags]);
        self.pod = Some(Plugin::launch(&mut command, &self.host.path(""), &self.host.path("registry")));
    }

    fn stop_pod(&mut self) {
        self.pod.take().into_iter().for_each(Plugin::terminate);
    }

    /// Writes the clique's ConfigMap, with this node in `own` and the peers in the other slots.
    fn list(&self, own: usize, peers: &[&str]) {
        let mut slots = Vec::from_iter(
            peers.iter().map(|address| json!({"node": address, "peer": {"address": address}})),
        );
        slots.insert(own, json!({"node": NODE, "peer": {"address": self.address}}));
        let slots =
            Value::from_iter(slots.into_iter().enumerate().map(|(index, slot)| (index.to_string(), slot)));
        domains::put(
            &self.host,
            &Clique::name_for(&self.clique),
            &json!({"id": self.clique, "size": 3, "slots": slots}),
        );
    }

    /// Waits until the daemon's links, as `nvidia-imex-ctl -N` shows them, start with this.
    #[track_caller]
    fn wait_for_links(&self, own: usize, links: &str) -> String {
        let mut command = Command::new(self.host.path("root/usr/bin/nvidia-imex-ctl"));
        command.arg("-N").arg("-c").arg(self.host.path("imex/daemon/imex.cfg"));
        let own = format!("-{own:04}: {links}");
        wait_for(
            links,
            || String::from_utf8(command.output().unwrap().stdout).unwrap(),
            |text| text.contains(&own),
        )
    }

    fn prepare(&self, name: &str) -> Result<Claim, String> {
        let claim = domains::claim(&self.host, name, json!({"domainID": "a"}));
        self.plugin.as_ref().unwrap().1.prepare(&claim).map(|_| claim)
    }

    fn unprepare(&self, claim: &Claim) {
        self.plugin.as_ref().unwrap().1.unprepare(claim).unwrap();
    }

    fn count(&self, what: &str) -> usize {
        self.host.sim().count_imex(what)
    }

    /// Shows a process named nvidia-imex in the host's `/proc`.
    fn show_a_daemon(&self) -> testkit::Pod {
        self.host.start_named_process("other", "old", "nvidia-imex")
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // A kill would leave the daemon running, since no container ends with the supervisor here.
        let _ = self.pod.as_ref().map(|pod| Command::new("kill").arg(pod.id().to_string()).status());
        let session = self.host.path("root/gpu-sim/imex-session");
        wait_until("the daemon's end", || std::fs::File::create(&session).unwrap().try_lock().is_ok());
    }
}

fn join<const N: usize>(nodes: [&Node; N]) {
    for (own, node) in nodes.iter().enumerate() {
        let others = nodes.iter().filter(|other| other.address != node.address);
        node.list(own, &Vec::from_iter(others.map(|other| other.address.as_str())));
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_burst_of_joins_loses_none_and_neither_a_job_nor_a_new_plugin_starts_a_daemon() {
    let (mut first, mut second, mut third) = (Node::ready(), Node::new(1), Node::new(1));
    let job = first.prepare("job").unwrap();
    [&mut second, &mut third].into_iter().for_each(|node| node.start_pod(""));
    join([&first, &second]);
    wait_until("the first signal", || first.count("signal") > 0);
    join([&first, &second, &third]);
    first.wait_for_links(0, "C C C");
    third.wait_for_links(1, "C C C");
    wait_until("every link", || second.wait_for_links(2, "").contains("Domain State: UP"));

    first.plugin.take().unwrap().0.terminate();
    first.plugin = Some(domains::start(&first.host, &["--device-wait-time=40"]));
    first.unprepare(&job);
    first.prepare("next").unwrap();
    assert_eq!(["start", "stop", "dropped-signal"].map(|what| first.count(what)), [1, 0, 0]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_daemon_of_another_clique_at_a_peers_old_address_is_refused() {
    let (own, mut stranger) = (Node::ready(), Node::new(2));
    stranger.start_pod("");
    stranger.list(1, &[&own.address]);
    wait_until_ready(&stranger.host);
    own.list(0, &[&stranger.address]);
    own.wait_for_links(0, "C !M!");
    stranger.stop_pod();
    assert_eq!(stranger.count("stop"), 1);
    own.wait_for_links(0, "C !M!");
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_daemon_keeps_its_slot_under_a_job_and_a_hung_one_is_restarted_only_without_one() {
    let node = Node::ready();
    let job = node.prepare("job").unwrap();
    node.list(1, &[&new_address()]);
    assert_eq!(wait_for_problem(&node.host, "needs a restart for its place")["slot"], 0);
    assert_has(node.prepare("more").unwrap_err(), "needs a restart for its place");
    node.unprepare(&job);
    wait_for_report(&node.host, |report| report["slot"] == 1 && report["problem"].is_null());

    let job = node.prepare("job").unwrap();
    node.host.sim().hang_imex().unwrap();
    wait_for_problem(&node.host, "is not answering");
    assert_eq!(node.count("start"), 2);
    node.unprepare(&job);
    wait_until_ready(&node.host);
    assert_eq!(node.count("start"), 3);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_daemon_that_fails_names_its_cause_and_any_rival_and_recovers_by_itself() {
    let mut node = Node::new(1);
    node.list(0, &[]);
    wait_for_problem(&node.host, "imex pod is not running");
    // An address that no interface has.
    let own = std::mem::replace(&mut node.address, "192.0.2.1".into());
    node.start_pod("");
    wait_for_problem(&node.host, "nvidia-imex has ended (exit status: 1): No matching network interface");
    node.host.wait_for_event("no multi-node job can start here: nvidia-imex has ended");
    assert_has(node.prepare("job").unwrap_err(), "No matching network interface");

    let (port, rival) = (std::net::TcpListener::bind((own.as_str(), 50000)).unwrap(), node.show_a_daemon());
    node.address = own;
    node.start_pod("");
    wait_for_problem(&node.host, &format!("another pod's nvidia-imex (process {}) still runs", rival.pid()));
    std::fs::remove_file(rival.process.join("cgroup")).unwrap();
    wait_for_problem(&node.host, "the host runs its own nvidia-imex");
    drop(rival);
    wait_for_problem(&node.host, "Cannot bind port 50000");
    drop(port);
    wait_until_ready(&node.host);
    node.prepare("job").unwrap();
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_hosts_daemon_is_never_taken_for_the_nodes_own_nor_stopped() {
    let mut node = Node::new(1);
    let [config, nodes] = ["host.cfg", "host-nodes.cfg"].map(|name| node.host.path(name));
    testkit::write(&nodes, &node.address);
    testkit::write(&config, format!("IMEX_NODE_CONFIG_FILE={}\nSERVER_PORT=0\n", nodes.display()));
    let mut command = Command::new(node.host.path("root/usr/bin/nvidia-imex"));
    let hosts =
        Plugin::launch(command.arg("-c").arg(config), &node.host.path(""), &node.host.path("registry"));
    hosts.wait_for_log("Identified this node");
    node.start_pod("");
    node.list(0, &[]);
    wait_for_problem(&node.host, "NV_ERR_IN_USE");
    assert_eq!(node.count("stop"), 0);
    hosts.terminate();
    wait_until_ready(&node.host);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn after_a_crash_the_daemon_waits_for_its_importers_and_a_slow_start_survives_new_peers() {
    let (first, mut second) = (Node::ready(), Node::new(1));
    second.host.sim().delay_imex(2000).unwrap();
    second.start_pod("");
    second.list(1, &[&new_address()]);
    wait_for_problem(&second.host, "is starting");
    join([&first, &second]);
    first.wait_for_links(0, "C C");
    assert!(!second.pod.as_ref().unwrap().log().contains("has ended"));
    wait_until("the recovery file", || {
        std::fs::read(first.host.path("imex/recovery/persist.dat")).is_ok_and(|text| !text.is_empty())
    });

    first.prepare("job").unwrap();
    first.list(0, &[&new_address()]);
    first.wait_for_links(0, "C D");
    first.host.sim().crash_imex().unwrap();
    first.host.wait_for_event("Internal error. Restart the multi-node jobs");
    wait_until("the restart", || first.count("start") == 2);
    assert_has(first.prepare("more").unwrap_err(), "Internal error");
    join([&first, &second]);
    wait_until_ready(&first.host);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_daemon_lets_the_driver_go_for_maintenance_and_follows_a_new_clique() {
    let mut node = Node::ready();
    let job = node.prepare("job").unwrap();
    node.host.annotate(json!({"gpu.nvidia.com/maintenance": "true"}));
    wait_for_problem(&node.host, "in maintenance");
    assert_eq!(node.count("stop"), 0);
    node.unprepare(&job);
    wait_until("the module's unload", || node.host.sim().unload().is_ok());
    node.host.sim().update(|state| state.fabric.clique = 2).and_then(|()| node.host.sim().load()).unwrap();
    node.host.annotate(json!({}));
    node.clique = node.clique.replace(".1", ".2");
    node.list(0, &[]);
    wait_for_report(&node.host, |report| report["clique"] == node.clique && report["problem"].is_null());
    assert_eq!(["start", "stop"].map(|what| node.count(what)), [2, 1]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn with_mutual_tls_peers_need_one_authority_and_a_renewal_needs_no_restart() {
    let mut nodes = [Node::new(1), Node::new(1)];
    for (node, authority) in nodes.iter_mut().zip(["ours", "theirs"]) {
        ["tls.key", "tls.crt", "ca.crt"]
            .iter()
            .for_each(|name| testkit::write(node.host.path("tls").join(name), authority));
        node.start_pod(&format!("--imex-tls-directory {}", node.host.path("tls").display()));
    }
    nodes[1].list(1, &[&nodes[0].address]);
    wait_until_ready(&nodes[1].host);
    join(nodes.each_ref());
    nodes[0].wait_for_links(0, "C I");
    testkit::write(nodes[1].host.path("tls/ca.crt"), "ours");
    nodes[1].wait_for_links(1, "C C");
    assert_eq!(nodes[1].count("start"), 1);
}
