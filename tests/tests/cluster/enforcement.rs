//! Every container here is privileged, so only the plugin's rules can deny it a device. No driver stands
//! behind the simulated ones: a permitted `open` gives "No such device", and a denied one "not permitted".

use std::collections::BTreeSet;

use e2e::{Cluster, SIMULATED};
use serde_json::{Value, json};
use testkit::{assert_has, wait_for};

/// Devices as `MAJOR:MINOR`.
type Devices = BTreeSet<String>;

/// Four GPUs, their render nodes, the MIG management capabilities and some IMEX channels.
const GUARDED: &str = "195:0 195:1 195:2 195:3 226:128 226:129 226:130 226:131 510:1 510:2 511:0 511:1 511:2";
/// `nvidiactl`, `nvidia-uvm` and another vendor's render node.
const UNGUARDED: &str = "195:255 509:0 226:190";

/// `own` lists the nodes that the runtime gave this container, and `permitted` those of its arguments that open.
const FUNCTIONS: &str = r#"
own() {
  for node in /dev/nvidia[0-9]* /dev/nvidia-caps*/* /dev/dri/*; do
    [ ! -c $node ] || printf '%d:%d\n' $(stat -c '0x%t 0x%T' $node)
  done
}
permitted() {
  for device; do
    [ -c /run/$device ] || mknod /run/$device c ${device%:*} ${device#*:}
    case $( (true </run/$device) 2>&1) in
      *"No such device"*) echo $device ;;
      *"not permitted"*) ;;
      *) echo "no-verdict-on-$device" ;;
    esac
  done
}
mkdir -p /run
"#;

const RELEASE_PEER: &str = "-n gpu-dra peer";
const MONITOR: &str = "-n kube-public monitor";
const EARLY: [&str; 2] = ["early -c main", "early -c sidecar"];
const LATE: [&str; 3] = ["late -c partition", "late -c channel", "second"];

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn only_a_claim_grants_a_device_from_switching_on_to_switching_off() {
    let mut cluster = Cluster::with(&flags("off"));
    start_the_early_pods(&cluster);
    nothing_is_guarded_or_hooked(&cluster);

    switch_to(&mut cluster, "enforce");
    start_the_late_pods(&cluster);
    each_container_opens_its_requests_and_no_more(&cluster);
    the_host_and_exempt_pods_open_everything(&cluster);
    grants_and_denials_are_reported(&cluster);
    the_rules_need_no_plugin_and_outlive_an_upgrade(&mut cluster);
    a_plugin_that_restarts_without_a_driver_guards_the_same(&cluster);

    switch_to(&mut cluster, "audit");
    an_audit_reports_and_denies_nothing(&cluster);

    cluster.install(&flags("off"));
    cluster.wait_for_log("its rules are removed");
    nothing_is_guarded_or_hooked(&cluster);
    for container in EARLY {
        assert_eq!(changes_seen_by(&cluster, container), ["permitted"], "{container}");
    }
    cluster.run(&format!("kubectl delete pod {RELEASE_PEER} --wait=false"));
}

fn start_the_early_pods(cluster: &Cluster) {
    let first_available =
        json!({"name": "b", "firstAvailable": [{"name": "any", "deviceClassName": "gpu.nvidia.com"}]});
    cluster.apply(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": "two"},
        "spec": {"spec": {"devices": {"requests": [request("a", "gpu"), first_available]}}}}));
    let mut sidecar = container("sidecar", json!([{"name": "claim", "request": "b"}]));
    sidecar["restartPolicy"] = "Always".into();
    let mut early = pod(
        "early",
        [container("main", json!([{"name": "claim", "request": "a"}])), container("none", json!([]))],
    );
    early["spec"]["initContainers"] = json!([sidecar]);
    early["spec"]["resourceClaims"] = json!([{"name": "claim", "resourceClaimTemplateName": "two"}]);
    cluster.apply(&early);
    // The release's labels count only in its namespace.
    cluster.apply(&with_release_labels(pod("stray", [container("main", json!([]))])));
}

fn start_the_late_pods(cluster: &Cluster) {
    cluster.apply(
        &json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "shared"},
        "spec": {"devices": {"requests": [request("partition", "mig"), request("channel", "imex")]}}}),
    );
    let sharing = |mut pod: Value| {
        pod["spec"]["resourceClaims"] = json!([{"name": "claim", "resourceClaimName": "shared"}]);
        pod
    };
    let listing = |request| container(request, json!([{"name": "claim", "request": request}]));
    cluster.apply(&sharing(pod("late", ["partition", "channel"].map(listing))));

    let mut monitor = pod("monitor", [container("main", json!([]))]);
    monitor["metadata"]["namespace"] = "kube-public".into();
    cluster.apply(&monitor);
    // With an owner, it goes with the release even if this test fails.
    let (mut peer, account) =
        (with_release_labels(pod("peer", [container("main", json!([]))])), "gpu-dra-kubelet-plugin");
    let uid = &cluster.get(&format!("-n gpu-dra serviceaccount {account}"))["metadata"]["uid"];
    peer["metadata"]["namespace"] = "gpu-dra".into();
    peer["metadata"]["ownerReferences"] =
        json!([{"apiVersion": "v1", "kind": "ServiceAccount", "name": account, "uid": uid}]);
    cluster.apply(&peer);

    // Its claim is prepared by then, so the plugin is not called for it.
    cluster.exec(LATE[0], "true");
    cluster.apply(&sharing(pod("second", [container("main", json!([{"name": "claim"}]))])));
}

fn nothing_is_guarded_or_hooked(cluster: &Cluster) {
    for container in [EARLY[0], "stray"] {
        assert_eq!(ask(cluster, container, &format!("permitted {GUARDED}")), devices(GUARDED), "{container}");
    }
    assert!(!cluster.run("cat /var/run/cdi/*").contains("grant"));
    assert_has(cluster.metrics(), "nvidia_dra_enforcement_active{mode=\"enforce\"} 0");
}

fn each_container_opens_its_requests_and_no_more(cluster: &Cluster) {
    let claiming: Vec<_> =
        EARLY.into_iter().chain(LATE).map(|name| (name, ask(cluster, name, "own"))).collect();
    let majors = |own: &Devices| own.iter().map(|device| &device[..3]).collect::<Vec<_>>().join(" ");
    assert_eq!(
        claiming.iter().map(|(_, own)| majors(own)).collect::<Vec<_>>(),
        ["195 226 226", "195 226 226", "195 510 510", "511", "195 510 510 511"]
    );
    let claimed = claiming.iter().flat_map(|(_, own)| own).cloned().collect::<Vec<_>>().join(" ");
    for (container, own) in
        claiming.into_iter().chain(["early -c none", "stray"].map(|name| (name, Devices::new())))
    {
        let permitted = ask(cluster, container, &format!("permitted {GUARDED} {claimed} {UNGUARDED}"));
        assert_eq!(permitted, &own | &devices(UNGUARDED), "{container}");
        if LATE.contains(&container) {
            assert_eq!(permitted_at_start(cluster, container), own, "{container}");
        }
    }
}

fn the_host_and_exempt_pods_open_everything(cluster: &Cluster) {
    let script = format!("permitted {GUARDED}");
    assert_eq!(
        devices(&cluster.run(&format!("{FUNCTIONS}{script}; cd /run; rm {GUARDED}"))),
        devices(GUARDED)
    );
    for pod in [MONITOR, RELEASE_PEER] {
        wait_for(pod, || ask(cluster, pod, &script), |permitted| *permitted == devices(GUARDED));
    }
}

fn grants_and_denials_are_reported(cluster: &Cluster) {
    let channel = cluster.exec(LATE[1], "ls /dev/nvidia-caps-imex-channels/*");
    cluster.wait_for_log(&format!("granted level=\"container\" device=\"{channel}\""));
    wait_for_report(cluster, "denied", "was denied");
}

fn the_rules_need_no_plugin_and_outlive_an_upgrade(cluster: &mut Cluster) {
    restart_and_check(cluster, "late -c partition");
    cluster.start_install(&format!("{} --set kubeletPlugin.nodeSelector.no=node", flags("enforce")));
    cluster.wait_for("kubectl -n gpu-dra get pods -o name", |pods| !pods.contains("kubelet-plugin"));
    restart_and_check(cluster, "second -c main");
    // This one started with no hook.
    restart_and_check(cluster, "early -c main");

    cluster.install(&format!("{} --set kubeletPlugin.cdiFormat=yaml", flags("enforce")));
    cluster.wait_for_log("enforcement is active");
    assert_eq!(changes_seen_by(cluster, "stray"), ["permitted", "denied"]);
}

fn an_audit_reports_and_denies_nothing(cluster: &Cluster) {
    assert_eq!(ask(cluster, "stray", &format!("permitted {GUARDED}")), devices(GUARDED));
    let metrics = wait_for_report(cluster, "allowed", "opened");
    // All of these keep opening a device too, and may.
    for pod in ["second", "monitor", "peer"] {
        let blames = |line: &str| line.contains("unclaimed") && line.contains(&format!("pod=\"{pod}\""));
        assert!(!metrics.lines().any(blames), "{metrics}");
    }
}

fn a_plugin_that_restarts_without_a_driver_guards_the_same(cluster: &Cluster) {
    cluster.simulate("fail", "--call nvmlInit --with unknown");
    cluster.run("pkill -KILL -f '^[/a-z]*gpu-dra plugin'");
    cluster.wait_for_log("nvmlInit");
    cluster.wait_for_log("enforcement is active");
    assert_eq!(ask(cluster, "stray", &format!("permitted {GUARDED}")), Devices::new());
    cluster.simulate("repair", "");
}

fn flags(mode: &str) -> String {
    format!(
        "{SIMULATED} --set simulation.profile=gb200,simulation.gpus=4,imex.enabled=true,featureGates.DynamicMIG=true \
         --set logVerbosity=5,enforcement.mode={mode},enforcement.exemptNamespaces[0]=kube-public"
    )
}

fn switch_to(cluster: &mut Cluster, mode: &str) {
    cluster.install(&flags(mode));
    cluster.wait_for_log("enforcement is active");
    assert_has(cluster.metrics(), format!("nvidia_dra_enforcement_active{{mode=\"{mode}\"}} 1"));
}

fn request(name: &str, class: &str) -> Value {
    json!({"name": name, "exactly": {"deviceClassName": format!("{class}.nvidia.com")}})
}

/// Logs what it may open at once. Then it keeps opening one of its devices, or else the first GPU, and logs
/// each change of the verdict.
fn container(name: &str, claims: Value) -> Value {
    let script = format!(
        r#"{FUNCTIONS}
        echo at-start $(permitted $(own) {GUARDED})
        trap exit TERM
        set -- $(own) 195:0
        while :; do
          now=denied; [ -z "$(permitted $1)" ] || now=permitted
          [ $now = "$last" ] || echo $now
          last=$now; sleep 0.2
        done"#
    );
    json!({"name": name, "image": "debian:stable-slim", "command": ["sh", "-c", script],
           "securityContext": {"privileged": true}, "resources": {"claims": claims}})
}

fn pod<const N: usize>(name: &str, containers: [Value; N]) -> Value {
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": {"containers": containers.as_slice()}})
}

fn with_release_labels(mut pod: Value) -> Value {
    pod["metadata"]["labels"] =
        json!({"app.kubernetes.io/name": "gpu-dra", "app.kubernetes.io/instance": "gpu-dra"});
    pod
}

fn devices(text: &str) -> Devices {
    text.split_whitespace().map(String::from).collect()
}

fn ask(cluster: &Cluster, container: &str, script: &str) -> Devices {
    // Its first line is out once it has made its nodes, which this would otherwise race to make.
    permitted_at_start(cluster, container);
    devices(&cluster.run(&format!("kubectl exec -i {container} -- sh <<'END'\n{FUNCTIONS}{script}\nEND")))
}

fn permitted_at_start(cluster: &Cluster, container: &str) -> Devices {
    let log = cluster.wait_for(&format!("kubectl logs {container}"), |log| log.starts_with("at-start"));
    devices(log.lines().next().unwrap().trim_start_matches("at-start"))
}

fn changes_seen_by(cluster: &Cluster, container: &str) -> Vec<String> {
    cluster.run(&format!("kubectl logs {container}")).lines().skip(1).map(String::from).collect()
}

fn restart_and_check(cluster: &Cluster, container: &str) {
    assert_eq!(changes_seen_by(cluster, container), ["permitted"], "{container}");
    let (own, (pod, name)) = (ask(cluster, container, "own"), container.split_once(" -c ").unwrap());
    cluster.command(&format!("kubectl exec {container} -- kill 1")).output().unwrap();
    let count = format!(
        "kubectl get pod {pod} -o jsonpath='{{.status.containerStatuses[?(@.name==\"{name}\")].restartCount}}'"
    );
    cluster.wait_for(&count, |count| count == "1");
    assert_eq!(permitted_at_start(cluster, container), own, "{container}");
}

/// Waits until the stray pod's opens of the first GPU are in an Event and in the metrics, and returns those.
fn wait_for_report(cluster: &Cluster, verdict: &str, verb: &str) -> String {
    let event = format!("pod default/stray {verb} /dev/nvidia0,");
    cluster.wait_for("kubectl events -A --for node/node-1", |events| events.contains(&event));
    let series = format!(
        r#"nvidia_dra_unclaimed_device_opens_total{{namespace="default",pod="stray",device="/dev/nvidia0",verdict="{verdict}"}}"#
    );
    wait_for(&series, || cluster.metrics(), |metrics| metrics.contains(&series))
}
