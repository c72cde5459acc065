//! What `validate` finds.

use std::path::Path;

use serde_json::{Value, json};
use testkit::{assert_has, stdout_of};

use crate::{gpu_dra, validate};

fn claim(devices: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": "a"}, "spec": {"devices": devices}})
}

fn request(class: &str) -> Value {
    json!({"name": "gpu", "exactly": {"deviceClassName": class}})
}

fn config(driver: &str, kind: &str, requests: &[&str]) -> Value {
    json!({"requests": requests, "opaque": {"driver": driver, "parameters": {"apiVersion": api::API_VERSION, "kind": kind}}})
}

/// Each finding as its severity, its field and its suggestion.
fn findings(manifest: &Value) -> Vec<String> {
    let (is_valid, output) = validate(manifest.to_string(), &["-o", "json"]);
    let findings = serde_json::from_str::<Value>(&output).unwrap()["findings"].as_array().unwrap().clone();
    assert_eq!(is_valid, findings.iter().all(|finding| finding["severity"] == "warning"));
    let words = |finding: &Value| {
        ["severity", "field", "suggestion"].map(|key| finding[key].as_str().unwrap_or("-")).join(" ")
    };
    findings.iter().map(|finding| words(finding).replace("spec.devices.", "")).collect()
}

#[test]
fn every_manifest_in_deploy_is_clean() {
    let deploy = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../deploy");
    let files = stdout_of(std::process::Command::new("find").arg(deploy).args(["-name", "*.yaml"]));
    let report: Value =
        serde_json::from_str(&stdout_of(gpu_dra("validate").args(["-o", "json"]).args(files.lines())))
            .unwrap();
    assert_eq!(report["findings"], json!([]));
    assert!(report["checked"].as_u64() >= Some(10), "{report}");
}

#[test]
fn a_config_must_reach_the_driver_and_suit_its_request() {
    let kind = "config[0].opaque.parameters.kind";
    let cases = [
        (config("gpu.nvidia.com", "MigDeviceConfig", &["gpu"]), None),
        (config("net.example.com", "Anything", &[]), None),
        (
            config("gpu.nvidia.com", "MigDeviceConfig", &["gpus"]),
            Some("error config[0].requests[0] gpu".into()),
        ),
        (
            config("gpu.nvida.com", "MigDeviceConfig", &[]),
            Some("error config[0].opaque.driver gpu.nvidia.com".into()),
        ),
        (
            config("mig.nvidia.com", "MigDeviceConfig", &[]),
            Some("error config[0].opaque.driver gpu.nvidia.com".into()),
        ),
        (config("gpu.nvidia.com", "GpuConfig", &["gpu"]), Some(format!("error {kind} MigDeviceConfig"))),
        (config("gpu.nvidia.com", "GpuConfig", &[]), Some(format!("warning {kind} MigDeviceConfig"))),
        (config("gpu.nvidia.com", "ComputeDomainDaemonConfig", &[]), Some(format!("error {kind} -"))),
    ];
    for (config, expected) in cases {
        let manifest = claim(json!({"requests": [request("mig.nvidia.com")], "config": [config]}));
        assert_eq!(findings(&manifest), Vec::from_iter(expected), "{manifest}");
    }
}

#[test]
fn a_config_for_a_request_must_suit_each_of_its_alternatives() {
    let alternatives =
        ["gpu", "mig"].map(|name| json!({"name": name, "deviceClassName": format!("{name}.nvidia.com")}));
    let naming = |name| {
        let config = config("gpu.nvidia.com", "GpuConfig", &[name]);
        findings(&claim(
            json!({"requests": [{"name": "any", "firstAvailable": alternatives}], "config": [config]}),
        ))
    };
    assert!(naming("any/gpu").is_empty());
    assert_eq!(naming("any"), ["error config[0].opaque.parameters.kind MigDeviceConfig"]);
}

#[test]
fn a_class_is_misspelt_only_if_it_is_near_a_known_one_and_not_defined() {
    let asking = |class| claim(json!({"requests": [request(class)]}));
    assert_eq!(
        findings(&asking("gpus.nvidia.com")),
        ["error requests[0].exactly.deviceClassName gpu.nvidia.com"]
    );
    assert!(findings(&asking("large.example.com")).is_empty());
    let class = json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": "gpus.nvidia.com"}});
    assert!(findings(&json!([asking("gpus.nvidia.com"), class])).is_empty());
}

#[test]
fn each_version_has_its_own_layout_of_requests() {
    let flat = json!({"name": "gpu", "deviceClassName": "gpu.nvidia.com"});
    let in_version = |version: &str, request: &Value| {
        let mut manifest = claim(json!({"requests": [request]}));
        manifest["apiVersion"] = format!("resource.k8s.io/{version}").into();
        findings(&manifest).concat().replace("warning apiVersion resource.k8s.io/v1", "")
    };
    let nested = request("gpu.nvidia.com");
    assert_eq!([in_version("v1beta1", &flat), in_version("v1beta2", &nested)], ["", ""]);
    assert_eq!([in_version("v1beta1", &nested), in_version("v1", &flat)], ["error requests[0].exactly -"; 2]);
    assert_eq!(in_version("v2", &nested), "error apiVersion resource.k8s.io/v1");
    assert_eq!(findings(&claim(json!({"configs": []}))), ["error configs config"]);
}

#[test]
fn names_in_selectors_and_constraints_are_checked() {
    let selecting = |expression: &str| {
        let spec = json!({"selectors": [{"cel": {"expression": expression}}]});
        findings(&json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "spec": spec}))
            .concat()
            .replace(" spec.selectors[0].cel.expression", "")
    };
    let cases = [
        ("device.attributes['gpu.nvidia.com'].clique == device.attributes['example.com'].anything", ""),
        ("device.attributes['gpu.nvidia.com'].productname == 'x'", "warning productName"),
        ("device.attributes['gpu.nvidia.com']['numaNode'] == 0", "warning resource.kubernetes.io/numaNode"),
        (
            "device.attributes['gpu.nvidia.com'].index == 0 || device.attributes['gpu.nvidia.com'].index == 2",
            "warning -",
        ),
        ("has(device.capacity['gpu.nvidia.com'].memroy)", "warning memory"),
        ("has(device.attributes['mig.nvidia.com'].profile)", "warning gpu.nvidia.com"),
        ("device.driver == 'gpu.nvidia.co'", "error gpu.nvidia.com"),
        ("device.driver = 'gpu.nvidia.com'", "error -"),
    ];
    for (expression, expected) in cases {
        assert_eq!(selecting(expression), expected, "{expression}");
    }

    let constraints = ["gpu.nvidia.com/nvlinkGroup", "gpu.nvidia.com/parentUuid", "clique"]
        .map(|it| json!({"matchAttribute": it}));
    let expected = [
        "warning constraints[1].matchAttribute parentUUID",
        "error constraints[2].matchAttribute gpu.nvidia.com/clique",
    ];
    assert_eq!(findings(&claim(json!({"constraints": constraints}))), expected);
}

#[test]
fn compute_domains_and_the_claims_for_them_are_checked() {
    let domain = |spec| json!({"apiVersion": api::API_VERSION, "kind": "ComputeDomain", "spec": spec});
    let channel = |mode| json!({"resourceClaimTemplate": {"name": "t"}, "allocationMode": mode});
    assert_eq!(
        findings(&domain(json!({"channel": channel("All")}))),
        ["warning spec.channel.allocationMode -"]
    );
    assert_eq!(
        findings(&domain(json!({"numNodes": -1, "channel": channel("single")}))),
        ["error spec.numNodes -", "error spec.channel.allocationMode Single"]
    );
    assert_eq!(findings(&domain(Value::Null)), ["error spec.channel.resourceClaimTemplate.name -"]);

    let by_hand = |class, driver, domain: Value| {
        let mut config = config(driver, "ComputeDomainChannelConfig", &[]);
        config["opaque"]["parameters"]["domainID"] = domain;
        findings(&claim(json!({"requests": [request(class)], "config": [config]})))
    };
    let (class, driver) = ("compute-domain-default-channel.nvidia.com", "compute-domain.nvidia.com");
    assert_eq!(by_hand(class, driver, json!("a-1")), [""; 0]);
    assert_eq!(by_hand(class, driver, Value::Null), ["error config[0].opaque.parameters.domainID -"]);
    assert_eq!(by_hand(class, "gpu.nvidia.com", json!("a-1")), ["error config[0].opaque.driver -"]);
    assert_eq!(
        by_hand("compute-domain-default-channels.nvidia.com", driver, json!("a-1")),
        [format!("error requests[0].exactly.deviceClassName {class}")]
    );
}

#[test]
fn bare_configs_are_checked_and_other_kinds_are_counted() {
    let (is_valid, output) =
        validate("kind: GpuConfig\napiVersion: resource.nvidia.com/v1beta1\nsharring: {}\n", &[]);
    assert!(!is_valid);
    assert_has(output, "in:3: error: document 1: sharring is an unknown field");

    let others = json!([
        {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "ComputeDomainClique"},
        {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"},
        {"apiVersion": "gpu.resource.example.com/v1alpha1", "kind": "GpuConfig", "other": 1},
        {"apiVersion": "example.com/v1", "kind": "ResourceClaim", "spec": 1},
    ]);
    assert_eq!(
        validate(others.to_string(), &[]),
        (true, "0 errors and 0 warnings in 0 objects; 4 others skipped\n".into())
    );
}

#[test]
fn the_shared_cases_are_judged_as_by_the_policy_and_by_prepare() {
    for case in testkit::config_cases() {
        let mut errors =
            findings(&claim(json!({"requests": [request("any")], "config": [{"opaque": case.opaque}]})));
        errors.retain(|finding| finding.starts_with("error"));
        let fields = Vec::from_iter(
            errors
                .iter()
                .filter_map(|error| error.split(' ').nth(1)?.strip_prefix("config[0].opaque.parameters.")),
        );
        assert_eq!((fields.first().copied(), errors.len()), (case.field, fields.len()), "{}", case.opaque);
    }
}

#[test]
fn a_selector_that_can_never_match_is_an_error_with_its_working_form() {
    let expand = |text: &str| {
        text.replace("C.", "device.capacity['gpu.nvidia.com'].")
            .replace("A.", "device.attributes['gpu.nvidia.com'].")
    };
    let found = |class: &str, expression: &str| {
        let selectors = json!([{"cel": {"expression": expand(expression)}}]);
        let all = findings(&claim(
            json!({"requests": [{"name": "gpu", "exactly": {"deviceClassName": class, "selectors": selectors}}]}),
        ));
        all.join("; ").replace("requests[0].exactly.selectors[0].cel.expression ", "")
    };
    for (wrong, right) in [
        ("C.memory >= 80", "C.memory.compareTo(quantity('80G')) >= 0"),
        ("C.memory >= quantity('40Gi')", "C.memory.compareTo(quantity('40Gi')) >= 0"),
        ("'40Gi' < C.memory", "C.memory.compareTo(quantity('40Gi')) > 0"),
        ("C.memory.isGreaterThan('40Gi')", "C.memory.isGreaterThan(quantity('40Gi'))"),
        ("C.memory.isGreaterThan(quantity('40GB'))", "quantity('40G')"),
        ("C.memory.isGreaterThan(quantity('40 GiB'))", "quantity('40Gi')"),
        ("A.cudaComputeCapability >= '8.0'", "A.cudaComputeCapability.compareTo(semver('8.0.0')) >= 0"),
        ("A.cudaComputeCapability in ['9.0']", "A.cudaComputeCapability.compareTo(semver('9.0.0')) == 0"),
        ("A.cudaComputeCapability.isGreaterThan(semver('8.0'))", "semver('8.0.0')"),
        ("cel.bind(g, device.attributes['gpu.nvidia.com'], g.gpuModuleID == '1')", "A.gpuModuleID == 1"),
        ("A.driverVersion.startsWith('580')", "-"),
        ("A.profile == '1g.5gb'", "-"),
        ("A.type == 'mig' && A.productName == 'a'", "-"),
        ("A.type == 'gpu' && has(A.profile) && A.profile == '1g.5gb'", "-"),
    ] {
        assert_eq!(found("gpu.nvidia.com", wrong), format!("error {}", expand(right)), "{wrong}");
    }
    for class in ["mig.nvidia.com", "imex.nvidia.com"] {
        assert_eq!(found(class, "A.clique == 'a.1'"), "error -", "{class}");
    }
    for (class, sound) in [
        ("gpu.nvidia.com", "A.clique == 'a.1'"),
        ("mig.nvidia.com", "A.profile == '1g.5gb'"),
        ("gpu.nvidia.com", "A.productName.contains('H100') || A.profile == '1g.5gb'"),
        ("gpu.nvidia.com", "A.type.upperAscii() == 'GPU' && !(A.type == 'mig' && A.profile == '1g.5gb')"),
        ("our-own", "A.profile == '1g.5gb'"),
        ("gpu.nvidia.com", "!has(A.profile) || A.profile == '1g.5gb'"),
        ("gpu.nvidia.com", "C.memory.compareTo(quantity('40G')) >= 0 && C.memory == quantity('80Gi')"),
        ("gpu.nvidia.com", "A.cudaComputeCapability.major() >= 8 && A.productName < 'Z'"),
        ("gpu.nvidia.com", "A.cudaComputeCapability.isGreaterThan(semver('8.0', true))"),
    ] {
        assert_eq!(found(class, sound), "", "{sound}");
    }
}

#[test]
fn a_beta_version_is_a_warning() {
    let mut old = claim(json!({"requests": [{"name": "gpu", "deviceClassName": "gpu.nvidia.com"}]}));
    old["apiVersion"] = "resource.k8s.io/v1beta1".into();
    assert_eq!(findings(&old), ["warning apiVersion resource.k8s.io/v1"]);
}

#[test]
fn a_no_break_space_is_named_with_its_line_unless_it_is_text() {
    let clean = "apiVersion: resource.k8s.io/v1\nkind: DeviceClass\nmetadata:\n  name: a\n  labels:\n    b: c\nspec:\n  selectors:\n  - cel: {expression: 'true'}\n";
    for (plain, odd, line) in [
        ("  name", "\u{a0}\u{a0}name", 4),
        ("kind: ", "kind:\u{a0}", 2),
        ("    b", "  \u{a0} b", 6),
        ("- cel", "-\u{a0}cel", 9),
        ("b: c", "b:\u{a0}c", 6),
    ] {
        let (is_valid, output) = validate(clean.replace(plain, odd), &[]);
        assert!(
            !is_valid && output.starts_with(&format!("in:{line}: error: the line has a no-break space")),
            "{odd}: {output}"
        );
    }
    assert!(validate(clean.replace("b: c", "b: 10\u{a0}GB # see:\u{a0}there"), &[]).0);
}
