use api::{Config, LimitError, MemoryLimit};
use serde_json::{Value, json};

/// The limit in MiB, among three GPUs of which one has two shares.
fn limit_of(uuid: &str, default: Value, per_device: Value) -> Result<Option<u64>, LimitError> {
    let settings =
        json!({"defaultPinnedDeviceMemoryLimit": default, "defaultPerDevicePinnedMemoryLimit": per_device});
    let config = Config::decode(&crate::with_mps(settings)).unwrap();
    let limit = config.mps().unwrap().memory_limit_of(uuid, &["GPU-c", "GPU-a", "GPU-b", "GPU-a"])?;
    Ok(limit.map(MemoryLimit::mib))
}

#[test]
fn a_key_is_a_uuid_or_an_index_into_the_sorted_uuids() {
    let limits = ["GPU-a", "GPU-b", "GPU-c"]
        .map(|uuid| limit_of(uuid, json!("1Gi"), json!({"1": "2Gi", "GPU-c": "3Gi"})));
    assert_eq!(limits, [Ok(Some(1024)), Ok(Some(2048)), Ok(Some(3072))]);
    assert_eq!(limit_of("GPU-a", Value::Null, json!({"1": "2Gi"})), Ok(None));
}

#[test]
fn a_key_for_no_device_fails_every_device() {
    for key in ["3", "GPU-d"] {
        let error = limit_of("GPU-a", Value::Null, json!({key: "1Gi"})).unwrap_err().to_string();
        assert!(
            error.contains(&format!("{key:?}, but the config's devices are GPU-a, GPU-b, GPU-c")),
            "{error}"
        );
    }
}

#[test]
fn two_keys_for_one_device_must_agree() {
    assert_eq!(limit_of("GPU-a", Value::Null, json!({"0": "1Gi", "GPU-a": "1024Mi"})), Ok(Some(1024)));
    let conflict = limit_of("GPU-a", Value::Null, json!({"0": "1Gi", "GPU-a": "2Gi"}));
    assert!(matches!(conflict, Err(LimitError::Conflict { uuid, .. }) if uuid == "GPU-a"));
}
