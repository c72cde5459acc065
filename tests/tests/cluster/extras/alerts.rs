//! The PodMonitor and the alert rules, against a real scrape.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use testkit::{assert_has, complaint_of, wait_for};

fn is_of_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// Whether the scrape has a series for a selector such as `name{label="value"}`, with these labels too.
fn has_series(scrape: &str, selector: &str, labels: &[&str]) -> bool {
    let name = selector.split(|c| !is_of_name(c)).next().unwrap();
    let matcher = selector[name.len()..].strip_prefix('{').map_or("", |rest| rest.split('}').next().unwrap());
    let mut series = scrape
        .lines()
        .filter_map(|line| line.strip_prefix(name))
        .filter(|rest| !rest.starts_with(is_of_name));
    series.any(|rest| {
        rest.contains(matcher) && labels.iter().all(|label| rest.contains(&format!("{label}=\"")))
    })
}

#[test]
#[ignore = "needs the cluster: run hack/test"]
fn each_metric_and_label_that_an_alert_uses_is_in_a_scrape() {
    let cluster = super::cluster();
    let template = format!(
        "helm template gpu-dra charts/gpu-dra -n gpu-dra --kube-version 1.34.0 {} \
         --set prometheus.rules.enabled=true,prometheus.podMonitor.enabled=true",
        super::flags()
    );
    let render = |file: &str| -> Value {
        let line = format!("{template} -s templates/{file}.yaml | kubectl label --local -f - -o json a=b");
        serde_json::from_str(&cluster.run(&line)).unwrap()
    };
    let monitor = &render("podmonitor")["spec"];
    let (label, value) = monitor["selector"]["matchLabels"].as_object().unwrap().iter().next().unwrap();
    let pods = cluster.get(&format!("-n gpu-dra pods -l {label}={}", value.as_str().unwrap()));
    let [pod] = &pods["items"].as_array().unwrap()[..] else { panic!("it selects {pods}") };
    let (endpoint, port) = (&monitor["podMetricsEndpoints"][0], &pod["spec"]["containers"][0]["ports"][1]);
    assert_eq!(endpoint["port"], port["name"]);
    assert_eq!(
        (&port["containerPort"], &endpoint["path"], &endpoint["scheme"]),
        (&json!(8443), &json!("/metrics"), &json!("https"))
    );
    let reader = format!("{template} -s templates/metrics-reader.yaml");
    cluster.run(&format!("{reader} | kubectl apply -f -"));
    let [secret, key] =
        ["name", "key"].map(|field| endpoint["authorization"]["credentials"][field].as_str().unwrap());
    let token = cluster.wait_for(
        &format!("kubectl -n gpu-dra get secret {secret} -o jsonpath={{.data.{key}}} | base64 -d"),
        |token| !token.is_empty(),
    );
    let scrape = cluster.scrape(&format!("--insecure-skip-tls-verify --token {token}"));
    cluster.wait_for(&scrape, |_| true);

    // Some series exist only while something is wrong: a pod opens another's GPU, and its own falls unhealthy.
    cluster.start_pod("a", |spec| spec["containers"][0]["securityContext"] = json!({"privileged": true}));
    let uuid = cluster.exec("a", "env | sed -n 's/^GPU_DRA_UUID_GPU_//p'");
    let own: u32 = uuid[..1].parse().unwrap();
    cluster.exec("a", &format!("mknod /tmp/other c 195 {}; ! cat /tmp/other", (own + 1) % 4));
    cluster.simulate("xid", &format!("--gpu {own} 79"));

    let rules = render("alerts")["spec"]["groups"][0]["rules"].as_array().unwrap().clone();
    let mut wanted = BTreeSet::new();
    for rule in &rules {
        let [expression, summary] =
            [&rule["expr"], &rule["annotations"]["summary"]].map(|text| text.as_str().unwrap());
        let labels =
            summary.split("$labels.").skip(1).filter_map(|rest| rest.split(|c| !is_of_name(c)).next());
        let labels: Vec<_> = labels.filter(|label| *label != "node").collect();
        assert!(expression.contains("nvidia_dra_") || expression.starts_with("up{"), "{expression}");
        wanted.extend(
            expression.match_indices("nvidia_dra_").map(|(at, _)| (&expression[at..], labels.clone())),
        );
    }
    assert!(wanted.len() >= 10, "{wanted:?}");
    assert_has(endpoint["relabelings"].to_string(), r#""targetLabel":"node""#);
    let missing = || {
        let scrape = cluster.run(&scrape);
        wanted.iter().filter(|(selector, labels)| !has_series(&scrape, selector, labels)).collect::<Vec<_>>()
    };
    wait_for("the alerts' series", missing, Vec::is_empty);

    super::prometheus::check_on_a_faulty_node(
        &cluster,
        &format!("{}:8443", pod["status"]["podIP"].as_str().unwrap()),
        &token,
    );
    let in_pod = "kubectl -n gpu-dra exec daemonset/gpu-dra-kubelet-plugin -c gpus -- gpu-dra doctor";
    assert_has(
        cluster.run(&format!("{in_pod} | tr -s ' '")),
        "ok enforcement the kernel has the rules for enforce",
    );
    assert_has(
        cluster.run(&format!("{in_pod} --enforcement audit | tr -s ' '")),
        "FAILED enforcement the kernel has the rules for enforce, not",
    );

    let name = pod["metadata"]["name"].as_str().unwrap();
    let anonymous =
        cluster.run(&format!("kubectl get --raw /api/v1/namespaces/gpu-dra/pods/{name}:8080/proxy/metrics"));
    assert!(
        wanted.iter().all(|(selector, _)| has_series(&anonymous, selector, &[]))
            && !anonymous.contains("pod=")
    );
    for (token, refusal) in [
        ("$(kubectl create token default)", "may not get nodes/metrics of node-1"),
        ("made-up", "must be logged in"),
    ] {
        let line = cluster.scrape(&format!("--insecure-skip-tls-verify --token {token}"));
        assert_has(complaint_of(&mut cluster.command(&line)), refusal);
    }
    let rights = |account: &str| {
        cluster.run(&format!(
            "kubectl auth can-i --list --as system:serviceaccount:gpu-dra:{account} | tr -s ' '"
        ))
    };
    let (own, anyones) = (rights(secret), rights("default"));
    assert_eq!(
        Vec::from_iter(own.lines().filter(|line| !anyones.contains(line))),
        ["nodes/metrics [] [] [get]"]
    );

    cluster.delete_workloads();
    cluster.simulate("reboot", "");
    cluster.wait_for(&scrape, |scrape| {
        scrape
            .lines()
            .filter(|line| line.starts_with("nvidia_dra_gpu_healthy") && line.ends_with(" 1"))
            .count()
            == 4
    });
    cluster.run(&format!("{reader} | kubectl delete --ignore-not-found -f -"));
}
