use std::fs;
use std::time::Duration;

use serde_json::{Value, json};
use testkit::{Availability, Claim, assert_has, result, wait_until};

use crate::{NOTHING, host_with};

#[test]
fn each_bad_claim_gets_its_own_error_and_the_good_one_is_prepared() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let altered = |name: &str, field: &str, value: &str| {
        let mut result = result("gpu", "gpu-1");
        result[field] = value.into();
        host.claim_with(name, json!({"results": [result]}))
    };
    let configured = |name: &str, parameters: Value| {
        let config =
            json!({"source": "FromClaim", "opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}});
        host.claim_with(name, json!({"results": [result("gpu", "gpu-1")], "config": [config]}))
    };
    let named =
        |name: &str, uid: &str| Claim { namespace: "default".into(), name: name.into(), uid: uid.into() };
    let version = "resource.nvidia.com/v1beta1";
    let (mut claims, causes): (Vec<_>, Vec<_>) = [
        (named("missing", "uid-missing"), "does not exist"),
        (host.claim_with("unallocated", Value::Null), "not allocated"),
        (
            Claim { uid: "old".into(), ..host.claim("recreated", &["gpu-1"]) },
            "recreated with UID uid-recreated",
        ),
        (altered("other-driver", "driver", "nic.example.com"), "no device of driver gpu.nvidia.com"),
        (altered("other-node", "pool", "node-2"), "from pool node-2, but this is node node-1"),
        (host.claim("unknown", &["gpu-1", "gpu-7"]), "no device \"gpu-7\" now (it has: gpu-0, gpu-1)"),
        (configured("kind", json!({"apiVersion": version, "kind": "TpuConfig"})), "TpuConfig"),
        (configured("field", json!({"apiVersion": version, "kind": "GpuConfig", "colour": 1})), "colour"),
        (configured("scalar", json!(3)), "the config is 3, but must be"),
        (named("a", "../../escape"), "is not a claim's UID"),
        (named("../../secrets/a", "uid-path"), "is not a claim's name"),
    ]
    .into_iter()
    .unzip();
    claims.push(host.claim("good", &["gpu-0"]));

    let mut results = kubelet.prepare_all(&claims, Duration::from_secs(60)).unwrap();
    assert!(host.edits(&results.pop().unwrap().unwrap()).is_some());
    results.into_iter().zip(causes).for_each(|(result, cause)| assert_has(result.unwrap_err(), cause));
    assert!(host.claim_files().iter().all(|file| file.contains("uid-good")));
}

#[test]
fn without_the_api_server_only_new_claims_fail() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&["--kube-api-timeout=3"]);
    let (old, new) = (host.claim("old", &["gpu-0"]), host.claim("new", &["gpu-1"]));
    let devices = kubelet.prepare(&old).unwrap();

    for outage in [Availability::Down, Availability::Stalled] {
        host.api.set(outage);
        let results = kubelet.prepare_all(&[old.clone(), new.clone()], Duration::from_secs(60)).unwrap();
        assert_eq!(results[0].as_ref(), Ok(&devices));
        assert_has(results[1].as_ref().unwrap_err(), "cannot reach the API server");
    }
    kubelet.unprepare(&old).unwrap();
    assert_eq!(host.claim_files(), NOTHING);
}

#[test]
fn a_short_outage_is_ridden_out_inside_the_call() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&["--kube-api-timeout=40"]);
    let claim = host.claim("a", &["gpu-0"]);
    host.api.set(Availability::Down);
    std::thread::scope(|scope| {
        let prepare = scope.spawn(|| kubelet.prepare(&claim));
        wait_until("a retry", || {
            host.api.requests().iter().filter(|r| r.ends_with("resourceclaims/a")).count() > 1
        });
        host.api.set(Availability::Up);
        assert!(prepare.join().unwrap().is_ok());
    });
}

#[test]
fn a_prepared_claim_cannot_move_to_other_devices() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    let devices = kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    assert_has(kubelet.prepare(&host.claim("a", &["gpu-1"])).unwrap_err(), "prepared with other devices");
    assert!(host.edits(&devices).is_some());
}

#[test]
fn a_later_releases_record_is_left_alone() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    kubelet.prepare(&claim).unwrap();
    fs::write(host.state("claims/uid-a.json"), r#"{"version": 99}"#).unwrap();
    let files = host.claim_files();

    assert_has(kubelet.unprepare(&claim).unwrap_err(), "run the later release");
    assert_eq!(host.claim_files(), files);
}

#[test]
fn the_shared_cases_are_judged_as_by_the_policy_and_by_validate() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    for (number, case) in testkit::config_cases().into_iter().enumerate() {
        // The config is for another request, so that a valid one needs no feature of this node.
        let config = json!([{"source": "FromClaim", "requests": ["other"], "opaque": case.opaque}]);
        let refusal = if case.opaque["driver"] == "gpu.nvidia.com" {
            let claim = host.claim_with(
                &format!("c{number}"),
                json!({"results": [result("gpu", "gpu-0")], "config": config}),
            );
            kubelet.prepare(&claim).map(|_| kubelet.unprepare(&claim).unwrap()).err()
        } else {
            let configs: Vec<_> = serde_json::from_value(config).unwrap();
            api::ChannelConfig::for_request("compute-domain.nvidia.com", &configs, "gpu")
                .err()
                .map(|cause| cause.to_string())
        };
        match case.field.zip(refusal.as_ref()) {
            Some((field, refusal)) => assert_has(refusal, format!("{field} ")),
            None => assert_eq!(case.field, refusal.as_deref(), "{}", case.opaque),
        }
    }
}
