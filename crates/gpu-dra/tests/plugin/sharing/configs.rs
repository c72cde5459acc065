//! Which config applies, and the errors for a bad config.

use gpu_sim::Effect;

use super::*;
use crate::host_with;

#[test]
fn the_claims_last_config_beats_the_class_and_an_empty_one_changes_nothing() {
    let host = host_with("h100", 2);
    (0..2).for_each(|gpu| host.sim().set_time_slice(gpu, "medium").unwrap());
    let (_plugin, kubelet) = host.start(&[]);
    let from_class = |interval| with(time_slicing(interval), "source", "FromClass".into());
    let for_request = |name: &str, interval| with(time_slicing(interval), "requests", json!([name]));
    for (configs, expected) in [
        (json!([from_class("Long")]), ["Long", "Long"]),
        (json!([time_slicing("Short"), from_class("Long")]), ["Short", "Short"]),
        (json!([from_class("Long"), for_request("b", "Short")]), ["Long", "Short"]),
        (json!([for_request("a", "Short"), time_slicing("Long")]), ["Long", "Long"]),
        (json!([config("GpuConfig", json!({"strategy": "TimeSlicing"}))]), ["Default", "Default"]),
        (json!([from_class("Long"), config("GpuConfig", Value::Null)]), ["Medium", "Medium"]),
        (json!([mps("MigDeviceConfig", json!({}))]), ["Medium", "Medium"]),
    ] {
        let results = [result("a", "gpu-0"), result("b/large", "gpu-1")];
        let claim = host.claim_with("a", json!({"results": results, "config": configs}));
        kubelet.prepare(&claim).unwrap();
        assert_eq!([0, 1].map(|gpu| settings(&host, gpu).0), expected, "{configs}");
        finish(&host, &kubelet, &[&claim], &[("Medium", "Default"); 2]);
    }
}

#[test]
fn a_bad_config_names_the_field_the_value_and_what_is_allowed_and_nothing_changes() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[MPS]);
    let limits = |settings| mps("GpuConfig", settings);
    for (bad, parts) in [
        (
            time_slicing("Brief"),
            ["sharing.timeSlicingConfig.interval", "Brief", "Default, Short, Medium or Long"],
        ),
        (
            config("GpuConfig", json!({"strategy": "Turns"})),
            ["sharing.strategy", "Turns", "TimeSlicing or MPS"],
        ),
        (
            limits(json!({"defaultActiveThreadPercentage": 101})),
            ["mpsConfig.defaultActiveThreadPercentage", "101", "from 0 to 100"],
        ),
        (
            limits(json!({"defaultPinnedDeviceMemoryLimit": "10GB"})),
            ["mpsConfig.defaultPinnedDeviceMemoryLimit", "10GB", "such as 10Gi"],
        ),
        (
            limits(json!({"defaultPerDevicePinnedMemoryLimit": {"1": "1Gi"}})),
            ["defaultPerDevicePinnedMemoryLimit", "\"1\"", "an index below 1"],
        ),
        (
            config("ComputeDomainDaemonConfig", Value::Null),
            ["kind is \"ComputeDomainDaemonConfig\"", "does not support", "GpuConfig"],
        ),
        (mps("MigDeviceConfig", json!({})), ["MigDeviceConfig", "request \"b\"", "use a GpuConfig"]),
    ] {
        let configs = [time_slicing("Long"), with(bad, "requests", json!(["b"]))];
        let results = [result("a", "gpu-0"), result("b", "gpu-1")];
        let error = kubelet
            .prepare(&host.claim_with("a", json!({"results": results, "config": configs})))
            .unwrap_err();
        parts.into_iter().for_each(|part| testkit::assert_has(&error, part));
        assert_restored(&host, &[UNTOUCHED; 2]);
    }
}

#[test]
fn a_strategy_that_is_off_names_its_switch() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&["--feature-gates=TimeSlicingSettings=false"]);
    for (config, switch) in [
        (time_slicing("Long"), "TimeSlicingSettings=false"),
        (mps("GpuConfig", json!({})), "mps.enabled=true"),
    ] {
        testkit::assert_has(kubelet.prepare(&claim(&host, "a", "gpu-0", config)).unwrap_err(), switch);
        assert_restored(&host, &[UNTOUCHED]);
    }
}

#[test]
fn a_card_without_time_slices_takes_only_the_default() {
    let host = host_with("l4", 1);
    host.sim().fail("nvmlSimGetTimeSlice", Effect::NotSupported, None).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    let long = claim(&host, "long", "gpu-0", time_slicing("Long"));
    testkit::assert_has(kubelet.prepare(&long).unwrap_err(), "does not support the setting");
    finish(&host, &kubelet, &[&long], &[UNTOUCHED]);

    let default = claim(&host, "default", "gpu-0", time_slicing("Default"));
    kubelet.prepare(&default).unwrap();
    finish(&host, &kubelet, &[&default], &[UNTOUCHED]);
}
