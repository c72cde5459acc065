//! The ComputeDomain plugin beside the host's own `nvidia-imex`, which needs no root.

use std::os::unix::net::UnixListener;
use std::sync::atomic::{AtomicU8, Ordering};

use gpu_sim::Phase;
use serde_json::{Value, json};
use testkit::domains::{self, assign, claim, wait_for_problem, wait_for_report, wait_until_ready};
use testkit::{Availability, Claim, Host, Kubelet, Plugin, assert_has, names_in, wait_for, wait_until};

use crate::{METRICS, NOTHING, each, host_with};

const HOST_MANAGED: &str = "--imex-mode=hostManaged";
const STATE: &str = "plugins/compute-domain.nvidia.com";

/// The administrator's daemon, on any free ports.
fn start_daemon(host: &Host) -> Plugin {
    static NEXT: AtomicU8 = AtomicU8::new(1);
    let directory = host.path("root/etc/nvidia-imex");
    let [config, nodes, socket] =
        ["config.cfg", "nodes.cfg", "imex_ctrl.sock"].map(|name| directory.join(name));
    testkit::write(&nodes, format!("127.0.1.{}\n", NEXT.fetch_add(1, Ordering::Relaxed)));
    let (nodes, socket) = (nodes.display(), socket.display());
    testkit::write(
        &config,
        format!(
            "IMEX_NODE_CONFIG_FILE={nodes}\nIMEX_CMD_UNIX_DOMAIN_PATH={socket}\nSERVER_PORT=0\nIMEX_CMD_PORT=0\n"
        ),
    );
    let mut command = std::process::Command::new(host.path("root/usr/bin/nvidia-imex"));
    Plugin::launch(command.arg("-c").arg(config), &host.path(""), &host.path("registry"))
}

/// A ready node, in a cluster whose domain `a` has channel 1536.
fn ready_node(flags: &[&str]) -> (Host, [Plugin; 2], Kubelet) {
    let host = host_with("gb200", 2);
    assign(&host, 1536, "a", Value::Null);
    let (daemon, (plugin, kubelet)) =
        (start_daemon(&host), domains::start(&host, &[&[HOST_MANAGED], flags].concat()));
    wait_until_ready(&host);
    (host, [plugin, daemon], kubelet)
}

/// The numbers of the channels that a container of the claim gets.
fn channels(host: &Host, kubelet: &Kubelet, claim: &Claim) -> Result<Vec<u64>, String> {
    let edits = host.edits(&kubelet.prepare(claim)?).unwrap();
    let nodes = edits["deviceNodes"].as_array().cloned().unwrap_or_default();
    let number = |node: &Value| {
        let minor = node["minor"].as_u64().unwrap_or(0);
        assert_eq!(node["path"], format!("/dev/nvidia-caps-imex-channels/channel{minor}"));
        minor
    };
    assert!(edits.as_object().unwrap().keys().all(|key| key == "deviceNodes"), "{edits}");
    Ok(nodes.iter().map(number).collect())
}

fn files(host: &Host) -> Vec<String> {
    [names_in(host.path("cdi")), names_in(host.path(STATE).join("claims"))].concat()
}

#[test]
fn a_node_serves_many_domains_and_many_claims_and_writes_nothing_for_them() {
    let (host, [plugin, _daemon], kubelet) = ready_node(&["--claims-per-node=3", METRICS]);
    let tickets = host.wait_for_devices(&["channel-0", "channel-1", "channel-2"]);
    let attributes = json!({"type": {"string": "channel"}, "id": {"int": 0}});
    assert!(tickets.iter().all(|ticket| ticket["attributes"] == attributes));
    assign(&host, 1537, "b", Value::Null);

    let (writes, claims) = (
        host.api.writes(),
        [("x", "a"), ("y", "a"), ("z", "b")].map(|(name, own)| claim(&host, name, json!({"domainID": own}))),
    );
    assert_eq!(
        claims.each_ref().map(|claim| channels(&host, &kubelet, claim).unwrap()),
        [[1536], [1536], [1537]]
    );
    plugin.wait_for_metric("nvidia_dra_compute_domain_claims 3");
    plugin.wait_for_metric(r#"nvidia_dra_imex_ready{clique="00000000-0000-0000-0000-000000000001.1"} 1"#);
    claims.iter().for_each(|claim| kubelet.unprepare(claim).unwrap());
    assert_eq!((files(&host), host.api.writes()), (vec![], writes));
    assert!(host.api.requests().iter().all(|request| !request.contains("computedomains")));
}

#[test]
fn a_claim_gets_nothing_on_its_own_word() {
    let (host, _running, kubelet) = ready_node(&["--all-channels-namespaces=slurm"]);
    assign(&host, 1537, "foreign", json!({"namespace": "other", "name": "secret"}));
    assign(&host, 1538, "deleted", json!({"isDeleted": true}));
    assign(&host, 1539, "moving", json!({"hasGoPods": true}));
    assign(&host, 2048, "high", Value::Null);
    for (parameters, refusal) in [
        (json!({"domainID": "foreign"}), "the namespace default has no ComputeDomain with the UID foreign"),
        (json!({"domainID": "unknown"}), "the namespace default has no ComputeDomain with the UID unknown"),
        (json!({"domainID": "deleted"}), "is deleted"),
        (json!({"domainID": "moving"}), "still run under the Go driver"),
        (json!({"domainID": "high"}), "raise NVreg_ImexChannelCount"),
        (json!({"domainID": "a", "allocationMode": "All"}), "allChannelsNamespaces"),
        (json!({"domainID": "a", "channel": 5}), "channel is an unknown field"),
        (json!({}), "domainID is missing"),
    ] {
        let error = kubelet.prepare(&claim(&host, "x", parameters)).unwrap_err();
        assert!(error.contains(refusal) && !error.contains("secret"), "{error}");
    }
    let bare = claim(&host, "bare", json!({}));
    host.edit_claim(&bare, |claim| claim["status"]["allocation"]["devices"]["config"] = json!([]));
    assert_has(kubelet.prepare(&bare).unwrap_err(), "has no ComputeDomainChannelConfig");
    assert_eq!(files(&host), NOTHING);
}

#[test]
fn a_listed_namespace_may_have_every_channel() {
    let (host, _running, kubelet) = ready_node(&["--all-channels-namespaces=slurm, default"]);
    let all = claim(&host, "all", json!({"domainID": "a", "allocationMode": "All"}));
    assert_eq!(channels(&host, &kubelet, &all), Ok(Vec::from_iter(0..2048)));
    assert_eq!(
        names_in(host.path("root/dev/nvidia-caps-imex-channels")),
        NOTHING,
        "the host's users get none"
    );
}

#[test]
fn without_a_fabric_a_claim_gets_no_channel_but_still_needs_its_domain() {
    let host = host_with("h100", 1);
    assign(&host, 1536, "a", Value::Null);
    let (_plugin, kubelet) = domains::start(&host, &[]);
    assert_eq!(wait_until_ready(&host), json!({}));
    assert_eq!(channels(&host, &kubelet, &claim(&host, "x", json!({"domainID": "a"}))), Ok(vec![]));
    assert_has(
        kubelet.prepare(&claim(&host, "y", json!({"domainID": "b"}))).unwrap_err(),
        "has no ComputeDomain",
    );
}

#[test]
fn a_node_that_has_just_joined_a_fabric_starts_no_pod_without_its_channel() {
    let host = host_with("gb200", 1);
    let set_cluster = |cluster| host.sim().update(|state| state.fabric.cluster = cluster).unwrap();
    set_cluster(0);
    assign(&host, 1536, "a", Value::Null);
    let (_daemon, (_plugin, kubelet)) =
        (start_daemon(&host), domains::start(&host, &[HOST_MANAGED, "--device-wait-time=40"]));
    assert_eq!(wait_until_ready(&host), json!({}));
    set_cluster(1);
    assert_eq!(channels(&host, &kubelet, &claim(&host, "x", json!({"domainID": "a"}))), Ok(vec![1536]));
}

#[test]
fn a_broken_fabric_or_daemon_refuses_new_claims_at_once_and_keeps_the_prepared_ones() {
    let (host, [plugin, daemon], kubelet) = ready_node(&[]);
    let [old, new] = ["old", "new"].map(|name| claim(&host, name, json!({"domainID": "a"})));
    kubelet.prepare(&old).unwrap();
    let set_fabric = |phase| host.sim().update(|state| state.fabric.phase = phase).unwrap();
    drop(daemon);
    assert_has(kubelet.prepare(&new).unwrap_err(), "the host's nvidia-imex is not ready");
    wait_for_problem(&host, "the host's nvidia-imex is not ready");
    host.wait_for_devices(&[]);
    let doctor = host.command().arg("doctor").output().unwrap();
    assert_has(
        String::from_utf8_lossy(&doctor.stdout),
        "FAILED     compute-domains  the host's nvidia-imex is not ready",
    );

    let _daemon = start_daemon(&host);
    wait_until_ready(&host);
    set_fabric(Phase::Broken);
    assert_has(kubelet.prepare(&new).unwrap_err(), "the NVLink fabric is broken");

    // As after a restart of the kubelet, with everything else down.
    drop(plugin);
    host.api.set(Availability::Down);
    let (_plugin, kubelet) = domains::start(&host, &[HOST_MANAGED]);
    assert_eq!(channels(&host, &kubelet, &old), Ok(vec![1536]));
    assert_eq!(files(&host).len(), 2);
}

#[test]
fn a_lost_spec_comes_back_and_a_claim_that_the_kubelet_forgot_goes() {
    let (host, [plugin, _daemon], kubelet) = ready_node(&[]);
    let [kept, forgotten, damaged] =
        ["kept", "forgotten", "damaged"].map(|name| claim(&host, name, json!({"domainID": "a"})));
    let devices = [&kept, &forgotten, &damaged].map(|claim| kubelet.prepare(claim).unwrap());
    drop(plugin);
    host.give_to_later_pod(&kept, &[]);
    host.delete_claim(&forgotten);
    testkit::write(host.path(STATE).join("claims/uid-damaged.json"), "{");
    std::fs::remove_dir_all(host.path("cdi")).unwrap();

    let _running = domains::start(&host, &[HOST_MANAGED]);
    wait_for(
        "the clean-up",
        || files(&host),
        |files| files.len() == 2 && files.iter().all(|name| name.contains("kept")),
    );
    assert_eq!(each(&host.edits(&devices[0]).unwrap()["deviceNodes"], "path").len(), 1);
}

#[test]
fn a_container_that_outlives_its_claim_keeps_its_channel_from_other_domains() {
    let (host, _running, kubelet) = ready_node(&[]);
    let first = claim(&host, "first", json!({"domainID": "a"}));
    kubelet.prepare(&first).unwrap();
    // Only the kubelet knows a later pod of a shared claim, and only until the unprepare.
    let pod = host.start_process();
    host.give_to_later_pod(&first, &[&pod]);
    kubelet.unprepare(&first).unwrap();
    host.give_to_later_pod(&first, &[]);
    assert_eq!(names_in(host.path("cdi")), NOTHING);
    wait_for_report(&host, |report| report["lingering"] == json!([1536]));

    assign(&host, 1536, "b", Value::Null);
    let second = claim(&host, "second", json!({"domainID": "b"}));
    assert_has(
        kubelet.prepare(&second).unwrap_err(),
        "another ComputeDomain still has this domain's channel",
    );
    drop(pod);
    wait_for_report(&host, |report| report["lingering"].is_null());
    assert_eq!(channels(&host, &kubelet, &second), Ok(vec![1536]));
}

#[test]
fn the_go_drivers_job_ends_in_peace_and_then_the_node_is_taken_over() {
    let host = host_with("gb200", 2);
    let _daemon = start_daemon(&host);
    assign(&host, 1536, "a", Value::Null);
    host.label(json!({"resource.nvidia.com/computeDomain": "old"}));
    let [job, daemon] = [("job", "channel-0"), ("daemon", "daemon-0")].map(|(name, device)| {
        let spec = format!(
            "cdiVersion: 0.5.0\nkind: k8s.compute-domain.nvidia.com/claim\ndevices:\n- name: uid-{name}-{device}\n  containerEdits:\n    \
             deviceNodes:\n    - {{path: /dev/nvidia-caps-imex-channels/channel0, major: 511}}\n"
        );
        testkit::write(host.path(format!("cdi/k8s.compute-domain.nvidia.com-claim_uid-{name}.yaml")), spec);
        claim(&host, name, json!({"domainID": "old"}))
    });
    testkit::write(host.path("cdi/k8s.compute-domain.nvidia.com-device_base.yaml"), "");
    testkit::write(host.path(STATE).join("checkpoint.json"), "{}");
    let socket = UnixListener::bind(host.path(STATE).join("dra.sock")).unwrap();

    domains::allow(&host);
    let mut plugin = domains::launch(&host, &[HOST_MANAGED, "--healthcheck-port=0"]);
    wait_until("a ready pod, which holds up no rollout", || {
        testkit::probe(plugin.port("probes"), "readiness")
    });
    assert_eq!((names_in(host.path("registry")), host.api.writes()), (vec![], 0));
    drop(socket);
    plugin.wait_for_socket();
    let kubelet = plugin.register();

    assert_eq!(wait_for_problem(&host, "the Go driver's daemon still serves")["hasGoClaims"], true);
    assert_eq!(
        kubelet.prepare(&job).unwrap()[0].cdi_ids,
        ["k8s.compute-domain.nvidia.com/claim=uid-job-channel-0"]
    );
    let new = claim(&host, "new", json!({"domainID": "a"}));
    assert_has(kubelet.prepare(&new).unwrap_err(), "the Go driver's daemon still serves");
    assert_eq!(host.labels()["resource.nvidia.com/computeDomain"], "old");

    kubelet.unprepare(&job).unwrap();
    wait_until("the label's removal", || host.labels() == json!({}));
    assert!(kubelet.prepare(&new).is_err(), "the Go driver's daemon has not yet gone");
    kubelet.unprepare(&daemon).unwrap();
    wait_until_ready(&host);
    wait_until("the clean-up", || {
        files(&host).is_empty() && !host.path(STATE).join("checkpoint.json").exists()
    });
    assert_eq!(channels(&host, &kubelet, &new), Ok(vec![1536]));
}

#[test]
fn a_channel_has_a_device_metadata_file_until_its_claim_ends() {
    let (host, _running, kubelet) = ready_node(&["--feature-gates=DeviceMetadata=true"]);
    let claim = claim(&host, "x", json!({"domainID": "a"}));
    let mount = host.edits(&kubelet.prepare(&claim).unwrap()).unwrap()["mounts"][0].take();
    assert_has(mount["containerPath"].to_string(), "/compute-domain.nvidia.com-metadata.json");
    let file = mount["hostPath"].as_str().unwrap();
    let content: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_eq!(content["requests"][0]["devices"][0]["attributes"]["type"], json!({"string": "channel"}));
    kubelet.unprepare(&claim).unwrap();
    assert!(!std::path::Path::new(file).exists());
}
