use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use e2e::{Cluster, SIMULATED, program};
use gpu_sim::{Hardware, Node};
use serde_json::{Value, json};
use testkit::{Claim, Kubelet, assert_has, names_in, wait_for};

const DOMAIN: &str = "00000000-0000-0000-0000-000000000001";
const CHANNEL: &str = "ls /dev/nvidia-caps-imex-channels";

fn cluster_with(flags: &str) -> Cluster {
    Cluster::with(&format!(
        "{SIMULATED} --set simulation.profile=gb200,imex.enabled=true,controller.poolLingerSeconds=2 {flags}"
    ))
}

/// Each pool's first and last channel.
fn ranges(cluster: &Cluster) -> BTreeMap<String, String> {
    let columns = r#"{range .items[*]}{.spec.pool.name} {.spec.devices[0].attributes.channel.int}-{.spec.devices[-1].attributes.channel.int}{"\n"}{end}"#;
    let listing = cluster
        .run(&format!("kubectl get resourceslices --field-selector spec.nodeName= -o jsonpath='{columns}'"));
    listing
        .lines()
        .filter_map(|line| line.split_once(' '))
        .map(|(pool, range)| (pool.into(), range.into()))
        .collect()
}

fn wait_for_pools(cluster: &Cluster, count: usize) -> BTreeMap<String, String> {
    wait_for("the pools", || ranges(cluster), |pools| pools.len() == count)
}

fn channel_claim(name: &str) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name},
           "spec": {"devices": {"requests": [{"name": "channel", "exactly": {"deviceClassName": "imex.nvidia.com"}}]}}})
}

/// Node objects with no kubelet, and the plugin processes of some. They go when this is dropped.
struct FurtherNodes<'a> {
    cluster: &'a Cluster,
    directory: tempfile::TempDir,
    processes: Vec<String>,
}

impl<'a> FurtherNodes<'a> {
    fn create(cluster: &'a Cluster, nodes: impl Iterator<Item = (String, Value)>) -> Self {
        let node = |(name, mut labels): (String, Value)| {
            labels["further"] = "yes".into();
            let status =
                json!({"capacity": {"pods": "10"}, "conditions": [{"type": "Ready", "status": "True"}]});
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status})
        };
        let further = Self { cluster, directory: tempfile::tempdir().unwrap(), processes: Vec::new() };
        let list = further.directory.path().join("nodes.json");
        testkit::write(
            &list,
            json!({"apiVersion": "v1", "kind": "List", "items": nodes.map(node).collect::<Vec<_>>()})
                .to_string(),
        );
        cluster.run(&format!("kubectl create -f {}", list.display()));
        further
    }

    /// Runs the plugin for one of them, on four GB200s in this clique.
    fn start_plugin(&mut self, name: &str, clique: u32) -> Kubelet {
        let home = self.directory.path().join(name);
        let node = Node::create(&home.join("root"), &Hardware::new("gb200", 4).unwrap()).unwrap();
        node.update(|state| state.fabric.clique = clique).unwrap();
        let flags = "--nvidia-driver-root root --proc-root root/proc --sys-root root/sys --cdi-root cdi \
                     --kubelet-registrar-directory-path registry --kubelet-plugins-directory-path plugins";
        let (home_path, plugin) = (home.display(), program("gpu-dra"));
        let start = format!(
            "cd {home_path}; {} plugin --node-name {name} {flags} >log 2>&1 & echo $!",
            plugin.display()
        );
        self.processes.push(self.cluster.run(&start));
        let is_listening = |names: &Vec<String>| {
            names.first().is_some_and(|name| {
                std::os::unix::net::UnixStream::connect(home.join("registry").join(name)).is_ok()
            })
        };
        Kubelet::register(
            &home
                .join("registry")
                .join(&wait_for("its socket", || names_in(home.join("registry")), is_listening)[0]),
        )
    }
}

impl Drop for FurtherNodes<'_> {
    fn drop(&mut self) {
        let remove = format!(
            "kill {} 2>/dev/null || true; kubectl delete jobs --all --wait=false; kubectl delete pods --all --force
             kubectl delete --raw '/api/v1/nodes?labelSelector=further'; kubectl uncordon node-1
             kubectl delete resourceslices --field-selector spec.nodeName!=node-1,spec.nodeName!=",
            self.processes.join(" ")
        );
        self.cluster.command(&remove).output().unwrap();
    }
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_jobs_pods_share_a_channel_and_another_claim_gets_another() {
    let cluster = cluster_with("");
    cluster.run("kubectl apply -f deploy/imex/multi-node-job.yaml");
    cluster.apply(&channel_claim("other"));
    cluster.start_pod("other", |spec| {
        spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "other"}])
    });
    let pods =
        cluster.wait_for("kubectl get pods -l job-name=training -o name", |pods| pods.lines().count() == 2);

    let channels: Vec<_> = pods.lines().chain(["other"]).map(|pod| cluster.exec(pod, CHANNEL)).collect();
    assert!(channels[0] == channels[1] && channels[0] != channels[2], "{channels:?}");
    assert_eq!(BTreeSet::from_iter(&channels).len(), 2);
    assert_eq!(pods.lines().flat_map(|pod| cluster.uuids_in(pod)).collect::<BTreeSet<_>>().len(), 8);
    assert_eq!(
        cluster.run("stat -c '%F %Hr:%Lr' /var/lib/gpu-sim/dev/nvidia-caps-imex-channels/*"),
        "character special file 511:1\ncharacter special file 511:2"
    );
    assert!(!cluster.run("cat /var/run/cdi/*base*").contains("imex"));

    // The pool outlasts its last node for as long as a claim has a channel of it.
    let fabric = |phase: &str| {
        cluster.run(&format!("{} fabric /var/lib/gpu-sim {phase}", program("gpu-sim").display()))
    };
    fabric("broken");
    cluster.wait_for("kubectl get nodes -l nvidia.com/gpu.clique -o name", str::is_empty);
    std::thread::sleep(Duration::from_secs(5));
    assert_eq!(ranges(&cluster), [(format!("{DOMAIN}.1"), "1-127".into())].into());
    cluster.delete_workloads();
    cluster.assert_no_claim_is_left();
    wait_for_pools(&cluster, 0);
    fabric("ready");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn a_node_in_a_hand_set_domain_gets_no_channel_and_no_gpu_until_its_fabric_is_ready() {
    let cluster = cluster_with("");
    cluster.run("kubectl label node node-1 nvidia.com/gpu.imex-domain=rack.7");
    cluster.simulate("fabric", "starting");
    cluster
        .wait_for("kubectl get nodes -l gpu.nvidia.com/fabric-not-ready -o name", |nodes| !nodes.is_empty());
    wait_for("the pool alone", || ranges(&cluster), |pools| pools.keys().eq(["rack.7"]));
    cluster.devices(127);
    cluster.apply(&channel_claim("channel"));
    cluster.start_pod("channel", |spec| {
        spec["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "channel"}])
    });
    cluster.start_pod("gpu", |_| {});
    let why = "kubectl get pods -o jsonpath='{.items[*].status.conditions[*].reason}'";
    cluster.wait_for(why, |why| why == "Unschedulable Unschedulable");
    cluster.wait_for("kubectl describe node node-1", |node| node.contains("FabricNotReady"));

    cluster.simulate("fabric", "ready");
    assert_has(cluster.exec("channel", CHANNEL), "channel");
    assert_eq!(cluster.uuids_in("gpu").len(), 1);
    cluster.delete_workloads();
    cluster.run("kubectl label node node-1 nvidia.com/gpu.imex-domain-");
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn the_scheduler_keeps_a_claims_pods_in_one_clique_and_each_node_prepares_the_same_channel() {
    let cluster = cluster_with("");
    cluster.run("kubectl -n gpu-dra rollout status deployment/gpu-dra-controller; kubectl cordon node-1");
    let cliques = [("a-1", 7), ("a-2", 7), ("b-1", 8), ("b-2", 8)];
    let mut nodes =
        FurtherNodes::create(&cluster, cliques.iter().map(|(name, _)| ((*name).into(), json!({}))));
    let kubelets = BTreeMap::from(cliques.map(|(name, clique)| (name, nodes.start_plugin(name, clique))));
    cluster.wait_for("kubectl get nodes -l further,nvidia.com/gpu.clique -o name", |nodes| {
        nodes.lines().count() == 4
    });
    wait_for(
        "both cliques",
        || ranges(&cluster),
        |pools| pools.contains_key(&format!("{DOMAIN}.7")) && pools.contains_key(&format!("{DOMAIN}.8")),
    );

    // One pod more than a clique has room for, though the other clique is empty.
    cluster.run(r"sed 's/\(completions\|parallelism\): 2/\1: 3/' deploy/imex/multi-node-job.yaml | kubectl apply -f -");
    let placed = r#"kubectl get pods -o jsonpath='{range .items[*]}{.spec.nodeName}{.status.conditions[0].reason}{"\n"}{end}' | sort"#;
    let outcomes = ["Unschedulable\na-1\na-2", "Unschedulable\nb-1\nb-2"];
    let placed = cluster.wait_for(&format!("export LC_ALL=C; {placed}"), |placed| outcomes.contains(&placed));

    let uid = cluster.run("kubectl get resourceclaim training-channel -o jsonpath='{.metadata.uid}'");
    let claim = Claim { namespace: "default".into(), name: "training-channel".into(), uid };
    let mut channels = BTreeSet::new();
    for (name, kubelet) in &kubelets {
        match kubelet.prepare(&claim) {
            Ok(_) if placed.contains(name) => {
                let spec =
                    cluster.run(&format!("cat {}/{name}/cdi/*claim*", nodes.directory.path().display()));
                channels.insert(serde_json::from_str::<Value>(&spec).unwrap()["devices"][0]["containerEdits"]["deviceNodes"][0]["path"].to_string());
            }
            refusal => assert_has(
                refusal.unwrap_err(),
                if placed.contains(name) { "no error" } else { "but this node is now in" },
            ),
        }
    }
    assert!(
        matches!(&Vec::from_iter(&channels)[..], [only] if only.contains("imex-channels/channel")),
        "{channels:?}"
    );

    // With every slice gone, the claim alone keeps its range from cliques that come earlier.
    let pool = format!("{DOMAIN}.{}", if placed.contains("a-1") { 7 } else { 8 });
    let before = ranges(&cluster);
    let scale = "kubectl -n gpu-dra scale deployment gpu-dra-controller --replicas";
    cluster.run(&format!("{scale} 0"));
    cluster.wait_for("kubectl -n gpu-dra get pods -l gpu-dra-component=controller -o name", str::is_empty);
    cluster.run("kubectl delete resourceslices --field-selector spec.nodeName=");
    let earlier =
        (2..5).map(|n| (format!("c-{n}"), json!({"nvidia.com/gpu.clique": format!("{DOMAIN}.{n}")})));
    let _earlier = FurtherNodes::create(&cluster, earlier);
    cluster.run(&format!("kubectl uncordon node-1; {scale} 1"));
    assert_eq!(wait_for_pools(&cluster, 6)[&pool], before[&pool]);
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn with_a_thousand_nodes_no_restart_or_failover_moves_a_range_and_nothing_is_written_at_rest() {
    let mut cluster = cluster_with("--set controller.replicas=2");
    // Racks of 18 nodes, eight to a domain. Every other domain has the label that operators set.
    let rack = |n: u32| {
        let label =
            if (n / 144).is_multiple_of(2) { "nvidia.com/gpu.clique" } else { "nvidia.com/gpu.imex-domain" };
        (
            format!("n{n}"),
            json!({label: format!("domain-{}.{}", n / 144, n / 18), "rack": (n / 18).to_string()}),
        )
    };
    let nodes = FurtherNodes::create(&cluster, (0..1000).map(rack));
    let all = wait_for_pools(&cluster, 1 + 56);
    let in_domains = all.iter().map(|(pool, range)| (pool.split('.').next(), range));
    assert_eq!(BTreeSet::from_iter(in_domains).len(), all.len());

    // The first rack goes, so a controller that counted afresh would move the seven after it.
    cluster.run("kubectl delete --raw '/api/v1/nodes?labelSelector=rack=0'");
    let before = wait_for_pools(&cluster, 56);
    let writes = r#"kubectl get --raw /metrics | grep '^apiserver_request_total.*resource="resourceslices"' | grep -E 'verb="(POST|PUT|PATCH|APPLY|DELETE)"'"#;
    let written = cluster.run(writes);
    let leader = "kubectl -n gpu-dra get lease gpu-dra-controller -o jsonpath='{.spec.holderIdentity}'";
    for victims in [format!("$({leader})"), "-l gpu-dra-component=controller".into()] {
        let old = cluster.run(leader);
        cluster.run(&format!("kubectl -n gpu-dra delete pod {victims}"));
        let new = cluster.wait_for(leader, |new| !new.is_empty() && new != old);
        cluster.wait_for(&format!("kubectl -n gpu-dra logs {new}"), |log| log.contains("now leads"));
        cluster.run("kubectl annotate --overwrite node n500 heartbeat=$(date +%s)");
        std::thread::sleep(Duration::from_secs(5));
        assert_eq!((ranges(&cluster), cluster.run(writes)), (before.clone(), written.clone()));
    }

    // The new leader is at work, and remembers a range whose slice is deleted.
    cluster.run("kubectl delete resourceslice domain-0-imex-7.gpu.nvidia.com");
    assert_eq!(wait_for_pools(&cluster, 56), before);
    drop(nodes);
    cluster.uninstall();
}
