use api::DeviceType::{Gpu, ImexChannel, Mig};
use api::{BadEntries, DeviceType, Entry};
use serde_json::{Value, json};

const DRIVER: &str = "gpu.nvidia.com";

fn config(source: &str, kind: &str, requests: &[&str]) -> Value {
    let opaque = json!({"driver": DRIVER, "parameters": crate::parameters(kind, Value::Null)});
    json!({"source": source, "requests": requests, "opaque": opaque})
}

fn entries(configs: &[Value]) -> Result<Vec<Entry>, BadEntries> {
    api::entries(DRIVER, &serde_json::from_value::<Vec<_>>(json!(configs)).unwrap())
}

fn winner(configs: &[Value], request: &str, device: DeviceType) -> Option<usize> {
    api::winner(&entries(configs).unwrap(), request, device).unwrap().map(|entry| entry.index)
}

#[test]
fn the_claims_last_config_wins_even_over_a_more_specific_one() {
    let configs = [
        config("FromClaim", "GpuConfig", &["a"]),
        config("FromClaim", "GpuConfig", &[]),
        config("FromClass", "GpuConfig", &["a"]),
    ];
    assert_eq!(winner(&configs, "a", Gpu), Some(1));
    assert_eq!(winner(&configs[2..], "a", Gpu), Some(0));
}

#[test]
fn a_config_without_requests_passes_over_devices_that_it_does_not_suit() {
    let configs = [config("FromClaim", "GpuConfig", &[]), config("FromClaim", "MigDeviceConfig", &[])];
    assert_eq!([Gpu, Mig, ImexChannel].map(|device| winner(&configs, "a", device)), [Some(0), Some(1), None]);
}

#[test]
fn a_request_covers_its_subrequests_and_nothing_else() {
    let configs = [config("FromClaim", "GpuConfig", &["a"]), config("FromClaim", "GpuConfig", &["a/y"])];
    assert_eq!(
        ["a", "a/x", "a/y", "ab"].map(|request| winner(&configs, request, Gpu)),
        [Some(0), Some(0), Some(1), None]
    );
}

#[test]
fn a_config_that_names_a_request_must_suit_it() {
    let entries = entries(&[config("FromClaim", "GpuConfig", &["a"])]).unwrap();
    assert_eq!(
        api::winner(&entries, "a", Mig).unwrap_err().to_string(),
        r#"a GpuConfig names the request "a", which is for a MIG partition; use a MigDeviceConfig, or name another request"#
    );
}

#[test]
fn other_drivers_configs_are_skipped_but_counted() {
    let foreign = json!({"source": "FromClaim", "opaque": {"driver": "net.example.com", "parameters": 1}});
    assert_eq!(winner(&[foreign.clone(), config("FromClaim", "GpuConfig", &[])], "a", Gpu), Some(1));

    let error = entries(&[foreign, config("FromClass", "X", &[]), config("FromClaim", "Y", &[])])
        .unwrap_err()
        .to_string();
    assert!(error.contains(r#"device class (status.allocation.devices.config[1]): kind is "X""#), "{error}");
    assert!(error.contains(r#"claim (status.allocation.devices.config[2]): kind is "Y""#), "{error}");
}
