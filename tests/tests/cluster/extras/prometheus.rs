//! The alert rules and the dashboard's queries, in a real Prometheus.

use std::path::Path;
use std::process::Command;

use e2e::{Cluster, repository, test_root};
use serde_json::{Value, json};
use testkit::{assert_has, stdout_of, wait_for};

/// For each alert, a series of one sample a minute that must raise it within half an hour, and one that must not.
const CASES: [(&str, &str, &str, &str); 12] = [
    ("GpuDraPluginDown", r#"up{job="gpu-dra/gpu-dra"}"#, "0x40", "1x25 0x15"),
    ("GpuDraDriverLost", r#"nvidia_dra_node_state{state="unavailable",node="a"}"#, "0 1x40", "0x40"),
    ("GpuDraGpuUnhealthy", "nvidia_dra_gpu_healthy", "0x40", "1x40"),
    ("GpuDraGpuUnresponsive", "nvidia_dra_unresponsive_gpus", "1x40", "0x40"),
    ("GpuDraPodOnUnhealthyDevice", "nvidia_dra_unhealthy_device_holders", "1x40", "0x40"),
    ("GpuDraPrepareFailing", "nvidia_dra_node_prepare_errors_total", "0+1x40", "0 9x40"),
    ("GpuDraUnprepareFailing", "nvidia_dra_node_unprepare_errors_total", "0+1x40", "0 9x40"),
    ("GpuDraReleaseStuck", "nvidia_dra_pending_releases", "1x40", "0x20 1x20"),
    ("GpuDraImexDaemonFailing", "nvidia_dra_imex_daemon_failures_total", "0+1x40", "0 1x40"),
    ("GpuDraDomainChannelsExhausted", r#"nvidia_dra_compute_domain_channels{state="free"}"#, "0x40", "1x40"),
    (
        "GpuDraEnforcementInactive",
        r#"nvidia_dra_enforcement_active{mode="enforce",node="a"}"#,
        "0x40",
        "1x40",
    ),
    ("GpuDraUnclaimedDeviceOpened", "nvidia_dra_unclaimed_device_opens_total", "1x40", "0x40"),
];

fn program(name: &str) -> String {
    test_root("prometheus").join("bin").join(name).display().to_string()
}

fn rules(cluster: &Cluster) -> Value {
    let line = "helm template gpu-dra charts/gpu-dra -n gpu-dra --kube-version 1.34.0 -s templates/alerts.yaml \
        --set prometheus.rules.enabled=true,prometheus.rules.runbookURL=https://example.com/runbooks \
        --set enforcement.mode=enforce,resources.computeDomains.enabled=true | kubectl label --local -f - -o json a=b";
    serde_json::from_str::<Value>(&cluster.run(line)).unwrap()["spec"].take()
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn each_alert_fires_for_its_trouble_alone_and_has_a_runbook() {
    let (rules, directory) = (rules(&super::cluster()), tempfile::tempdir().unwrap());
    let (all, runbooks) = (
        rules["groups"][0]["rules"].as_array().unwrap(),
        std::fs::read_to_string(repository("docs/runbooks.md")).unwrap(),
    );
    assert_eq!(
        Vec::from_iter(all.iter().map(|rule| rule["alert"].as_str().unwrap())),
        CASES.map(|case| case.0)
    );
    for (rule, (alert, ..)) in all.iter().zip(CASES) {
        assert_eq!(
            rule["annotations"]["runbook_url"],
            format!("https://example.com/runbooks#{}", alert.to_lowercase())
        );
        assert_has(&runbooks, format!("\n## {alert}\n"));
    }
    let test = |series, values, firing: Option<&str>| {
        let ready = json!({"series": r#"nvidia_dra_node_state{state="ready",node="a"}"#, "values": "1x40"});
        let samples = Value::from_iter(
            firing.map(|alert| json!({"labels": format!(r#"{{alertname="{alert}"}}"#), "value": 1})),
        );
        let query = json!({"expr": r#"count by (alertname) (ALERTS{alertstate="firing"})"#, "eval_time": "30m", "exp_samples": samples});
        json!({"interval": "1m", "input_series": [ready, {"series": series, "values": values}], "promql_expr_test": [query]})
    };
    let tests = CASES
        .iter()
        .flat_map(|(alert, series, bad, good)| [test(series, bad, Some(alert)), test(series, good, None)]);
    testkit::write(directory.path().join("rules"), rules.to_string());
    testkit::write(
        directory.path().join("tests"),
        json!({"rule_files": ["rules"], "tests": Value::from_iter(tests)}).to_string(),
    );
    stdout_of(Command::new(program("promtool")).current_dir(&directory).args(["test", "rules", "tests"]));
}

/// Stops Prometheus even if the test fails.
struct Server<'a>(&'a Cluster, &'a Path);

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = self.0.command(&format!("kill $(cat {}/pid)", self.1.display())).output();
    }
}

/// Has a real Prometheus scrape a node on which a pod holds an unhealthy GPU, and has opened another.
pub fn check_on_a_faulty_node(cluster: &Cluster, address: &str, token: &str) {
    let (mut rules, directory) = (rules(cluster), tempfile::tempdir().unwrap());
    rules["groups"][0]["rules"].as_array_mut().unwrap().iter_mut().for_each(|rule| rule["for"] = "0s".into());
    let job = json!({"job_name": "gpu-dra/gpu-dra", "scheme": "https", "honor_labels": true, "bearer_token": token,
        "tls_config": {"insecure_skip_verify": true}, "static_configs": [{"targets": [address], "labels": {"node": "node-1"}}]});
    let config = json!({"global": {"scrape_interval": "3s", "evaluation_interval": "1s"}, "rule_files": ["rules"], "scrape_configs": [job]});
    testkit::write(directory.path().join("rules"), rules.to_string());
    testkit::write(directory.path().join("prometheus.yml"), config.to_string());
    let start = format!(
        "{} --config.file prometheus.yml --storage.tsdb.path data --web.listen-address 127.0.0.1:19090 >log 2>&1 </dev/null & echo $! >pid",
        program("prometheus")
    );
    cluster.run(&format!("cd {}; {start}", directory.path().display()));
    let (_server, promtool) = (Server(cluster, directory.path()), program("promtool"));
    let query = |query: &str| format!("{promtool} query instant http://127.0.0.1:19090 '{query}'");

    let expected = ["GpuDraGpuUnhealthy", "GpuDraPodOnUnhealthyDevice", "GpuDraUnclaimedDeviceOpened"];
    cluster.wait_for(&query("ALERTS"), |firing| expected.iter().all(|alert| firing.contains(alert)));

    let dashboard: Value = serde_json::from_str(
        &std::fs::read_to_string(repository("charts/gpu-dra/files/dashboard.json")).unwrap(),
    )
    .unwrap();
    let expressions =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    // Without its fallback and its threshold, each query must find a series.
    let bare = |target: &Value| {
        let expression =
            target["expr"].as_str().unwrap().replace("$node", ".+").replace("$__rate_interval", "1m");
        cluster.run(&query(&expression));
        expression.replace(" or vector(0)", "").replace(" > 3600", "")
    };
    let expressions = Vec::from_iter(expressions.map(bare));
    let empty = || {
        Vec::from_iter(
            expressions.iter().filter(|expression| !cluster.run(&query(expression)).contains("=>")),
        )
    };
    assert!(expressions.len() > 10);
    wait_for("a series for each panel", empty, Vec::is_empty);
}
