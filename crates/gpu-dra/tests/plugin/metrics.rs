//! Usage by claim and pod, the logs, and their manual.

use gpu_sim::Effect;
use serde_json::{Value, json};
use testkit::{assert_has, result};

use crate::mig::{ON_DEMAND, first_uuid, small};
use crate::sharing::share_claim_in;
use crate::{METRICS, TENANT_LABELS, host_with, run_on_gpu};

#[test]
fn usage_goes_to_the_claim_and_pod_that_cause_it() {
    let host = host_with("h100", 3);
    let (plugin, kubelet) = host.start(&[METRICS, TENANT_LABELS, ON_DEMAND, "--consumable-shares=memory"]);
    let share = |name: &str| {
        let mut result = result("gpu", "gpu-2");
        result["shareID"] = name.into();
        host.claim_with(name, json!({"results": [result]}))
    };
    let claims = [host.claim("part", &[&small(0)]), host.claim("whole", &["gpu-1"]), share("x"), share("y")];
    let pods = claims.each_ref().map(|claim| host.run_pod(claim));
    host.edit_claim(&claims[1], |claim| claim["status"]["reservedFor"][0]["name"] = "a\"} 1\n\\".into());
    claims.iter().for_each(|claim| drop(kubelet.prepare(claim).unwrap()));
    for (mib, (pod, (gpu, instance))) in
        (1..).zip(pods.iter().zip([(0, Some(7)), (1, None), (2, None), (2, None)]))
    {
        run_on_gpu(&host, gpu, instance, pod, mib);
    }
    crate::mig::wait_for_count(&host, 3 * 26);

    let device = |name: &str, uuid: String| format!("device=\"{name}\",uuid=\"{uuid}\"");
    let (part, whole, shared) = (
        device(&small(0), first_uuid(&host, 0)),
        device("gpu-1", host.uuid(1)),
        device("gpu-2", host.uuid(2)),
    );
    let user = |device, claim, pod| format!("{device},namespace=\"default\",claim=\"{claim}\",pod=\"{pod}\"");
    let odd = user(&whole, "whole", r#"a\"} 1\n\\"#);
    for line in [
        format!("claim_memory_used_bytes{{{}}} 1048576.0", user(&part, "part", "part-pod")),
        format!("claim_memory_used_bytes{{{odd}}} 2097152.0"),
        format!("claim_memory_used_bytes{{{}}} 3145728.0", user(&shared, "x", "x-pod")),
        format!("claim_memory_used_bytes{{{}}} 4194304.0", user(&shared, "y", "y-pod")),
        format!("claim_utilization_ratio{{{odd}}} 0.25"),
        format!("device_memory_used_bytes{{{shared}}} 7340032.0"),
        format!("device_memory_total_bytes{{{part}}} 10468982784.0"),
        format!("device_utilization_ratio{{{shared}}} 0.5"),
    ] {
        plugin.wait_for_metric(&format!("nvidia_dra_{line}"));
    }
    assert_eq!(plugin.get("/metrics").matches("claim_utilization_ratio{").count(), 1);
}

#[test]
fn a_query_that_hangs_costs_a_scrape_only_the_usage() {
    let host = host_with("l4", 1);
    host.sim().fail("nvmlDeviceGetUtilizationRates", Effect::Hang, None).unwrap();
    let (plugin, _) = host.start(&[METRICS, "--nvml-timeout=60"]);
    host.wait_for_devices(&["gpu-0"]);
    let metrics = plugin.get("/metrics");
    assert_has(&metrics, "nvidia_dra_node_state{state=\"ready\"} 1");
    assert!(!metrics.contains("device_utilization_ratio{"));
}

#[test]
fn the_manual_has_every_metric_and_label() {
    let host = host_with("l4", 1);
    let (plugin, kubelet) = host.start(&[METRICS, TENANT_LABELS]);
    kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    let (metrics, manual) = (plugin.get("/metrics"), include_str!("../../../../docs/metrics.md"));
    let families =
        Vec::from_iter(metrics.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')));
    assert!(families.len() > 10, "{metrics}");
    for (family, kind) in families {
        let name = format!("{family}{}", if kind == "counter" { "_total" } else { "" });
        let row = manual.lines().find(|row| row.starts_with(&format!("| `{name}` |"))).expect(&name);
        let series = metrics.lines().filter_map(|line| line.strip_prefix(&name)?.strip_prefix('{'));
        for label in series.flat_map(|labels| labels.split(',')).filter_map(|pair| pair.split_once('=')) {
            assert_has(row, format!("`{}`", label.0));
        }
    }
}

#[test]
fn json_logs_carry_the_claim_of_a_failure() {
    let host = host_with("l4", 1);
    let (plugin, kubelet) = host.start(&["--logging-format=json"]);
    kubelet.prepare(&host.claim("a", &["gpu-\"7\n"])).unwrap_err();
    let log = plugin.wait_for_log("has no device");
    let lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let lines: Vec<Value> = lines.map(|line| serde_json::from_str(line).unwrap()).collect();
    let failure = lines.iter().find(|line| line.to_string().contains("has no device")).unwrap();
    assert_eq!([&failure["span"]["claim"], &failure["span"]["uid"]], ["default/a", "uid-a"], "{failure}");
}

#[test]
fn a_claims_later_pod_is_charged_to_it_and_a_stranger_on_its_gpu_is_not() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[METRICS, TENANT_LABELS]);
    let claim = host.claim("a", &["gpu-0"]);
    let (first, later, stranger) = (host.run_pod(&claim), host.start_process(), host.start_process());
    kubelet.prepare(&claim).unwrap();
    host.give_to_later_pod(&claim, &[&first, &later]);
    run_on_gpu(&host, 0, None, &later, 1);
    run_on_gpu(&host, 0, None, &stranger, 2);

    let labels = format!(
        r#"device="gpu-0",uuid="{}",namespace="default",claim="a",pod="{}""#,
        host.uuid(0),
        later.uid
    );
    plugin.wait_for_metric(&format!("nvidia_dra_claim_memory_used_bytes{{{labels}}} 1048576.0"));
    assert!(!plugin.get("/metrics").contains(&stranger.uid));

    host.give_to_later_pod(&claim, &[&later]);
    std::fs::create_dir_all(host.path(format!("host/var/log/pods/default_second_{}", later.uid))).unwrap();
    let text = plugin.get("/metrics");
    let holders = Vec::from_iter(text.lines().filter(|line| line.starts_with("nvidia_dra_device_holders")));
    assert_eq!(
        holders,
        [r#"nvidia_dra_device_holders{device="gpu-0",namespace="default",claim="a",pod="second"} 1"#]
    );
}

#[test]
fn an_anonymous_scrape_has_every_series_summed_and_no_tenants_name() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[METRICS, "--consumable-shares=4"]);
    let start = |name, memory_mib| {
        let claim = share_claim_in(&host, "default", name, "gpu-0", json!({"shares": "1"}), &[]);
        let pod = host.run_pod(&claim);
        kubelet.prepare(&claim).unwrap();
        run_on_gpu(&host, 0, None, &pod, memory_mib);
        pod
    };
    let _pods = [start("secret-a", 1), start("secret-b", 2)];
    host.sim().xid(0, 48).unwrap();

    let device = format!(r#"device="gpu-0",uuid="{}""#, host.uuid(0));
    plugin.wait_for_metric(&format!("nvidia_dra_claim_memory_used_bytes{{{device}}} 3145728.0"));
    plugin.wait_for_metric(r#"nvidia_dra_device_holders{device="gpu-0"} 2"#);
    plugin.wait_for_metric(r#"nvidia_dra_unhealthy_device_holders{device="gpu-0"} 2"#);
    let scrape = plugin.get("/metrics");
    assert!(!scrape.contains("secret") && !scrape.contains("default"), "{scrape}");
}

#[test]
fn a_claimed_gpus_idle_time_grows_until_it_works() {
    let host = host_with("h100", 2);
    let (plugin, kubelet) = host.start(&[METRICS, TENANT_LABELS]);
    let claims = [host.claim("idle", &["gpu-0"]), host.claim("busy", &["gpu-1"])];
    let pods = claims.each_ref().map(|claim| (host.run_pod(claim), kubelet.prepare(claim).unwrap()).0);
    run_on_gpu(&host, 1, None, &pods[1], 1);
    let seconds = || {
        let metrics = plugin.get("/metrics");
        ["idle", "busy"].map(|claim| {
            let is_it = |line: &&str| {
                line.starts_with("nvidia_dra_claim_idle_seconds")
                    && line.contains(&format!("claim=\"{claim}\""))
            };
            metrics.lines().find(is_it).and_then(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        })
    };
    testkit::wait_for("the idle time", seconds, |[idle, busy]| *idle >= Some(3.0) && *busy == Some(0.0));
    run_on_gpu(&host, 0, None, &pods[0], 1);
    testkit::wait_for("its end", seconds, |both| *both == [Some(0.0); 2]);
}
