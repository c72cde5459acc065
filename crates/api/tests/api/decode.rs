use api::{API_VERSION, Config, GpuConfig, Interval, MigDeviceConfig, MigSharing, MpsConfig};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::{parameters, with_mps};

fn complaint(parameters: &Value) -> String {
    Config::decode(parameters).unwrap_err().to_string()
}

#[test]
fn what_is_left_out_gets_its_default() {
    let decode = |kind, sharing| Config::decode(&parameters(kind, sharing)).unwrap();
    assert_eq!(decode("GpuConfig", Value::Null), Config::Gpu(GpuConfig::default()));
    for (block, interval) in [
        (Value::Null, Interval::Default),
        (json!({}), Interval::Default),
        (json!({"interval": "Long"}), Interval::Long),
    ] {
        let config = decode("GpuConfig", json!({"strategy": "TimeSlicing", "timeSlicingConfig": block}));
        assert_eq!((config.interval(), config.mps()), (Some(interval), None));
    }
    assert_eq!(decode("MigDeviceConfig", json!({"strategy": "MPS"})).mps(), Some(&MpsConfig::default()));
    assert_eq!(
        decode("MigDeviceConfig", json!({"strategy": "TimeSlicing"})),
        Config::MigDevice(MigDeviceConfig { sharing: Some(MigSharing::TimeSlicing) })
    );
}

#[test]
fn only_an_imex_config_may_have_the_old_version() {
    for version in [API_VERSION, "gpu.nvidia.com/v1alpha1"] {
        let parameters = json!({"apiVersion": version, "kind": "ImexChannelConfig", "other": null});
        assert_eq!(Config::decode(&parameters), Ok(Config::ImexChannel));
    }
    let old = json!({"apiVersion": "gpu.nvidia.com/v1alpha1", "kind": "GpuConfig"});
    assert!(complaint(&old).ends_with(r#"(did you mean "resource.nvidia.com/v1beta1"?)"#));
}

#[test]
fn a_mistake_names_the_field_the_value_and_what_is_allowed() {
    let cases = [
        (json!([1]), "the config is [1], but must be an object"),
        (parameters("GpuConfig", json!({})), "sharing.strategy is missing, but must be TimeSlicing or MPS"),
        (
            parameters("ComputeDomainDaemonConfig", Value::Null),
            r#"kind is "ComputeDomainDaemonConfig", which this driver does not support; it takes GpuConfig, MigDeviceConfig, ImexChannelConfig or VfioDeviceConfig"#,
        ),
        (
            parameters(
                "GpuConfig",
                json!({"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Lnog"}}),
            ),
            r#"sharing.timeSlicingConfig.interval is "Lnog", but must be Default, Short, Medium or Long (did you mean "Long"?)"#,
        ),
        (
            parameters("MigDeviceConfig", json!({"strategy": "TimeSlicing", "timeSlicingConfig": {}})),
            "sharing.timeSlicingConfig is an unknown field, with the value {}; use strategy or mpsConfig",
        ),
        (
            parameters("GpuConfig", json!({"strategy": "TimeSlicing", "mpsConfig": {}})),
            "sharing.mpsConfig does not go with the strategy TimeSlicing; remove it, or change the strategy",
        ),
        (
            with_mps(json!({"defaultPinnedDeviceMemoryLimit": "512m"})),
            r#"sharing.mpsConfig.defaultPinnedDeviceMemoryLimit is "512m", but must be a quantity of at least 1Mi, such as 10Gi (did you mean "512Mi"?)"#,
        ),
    ];
    for (parameters, expected) in cases {
        assert_eq!(complaint(&parameters), expected);
    }
}

#[test]
fn all_mistakes_come_together() {
    let mps = json!({
        "defaultActiveThreadPercentage": 101, "multi_user": true,
        "defaultPerDevicePinnedMemoryLimit": {"first": "10 GB"},
    });
    let parameters =
        json!({"apiVersion": "v1", "kind": "GPUConfig", "sharing": {"strategy": "mps", "mpsConfig": mps}});
    let mistakes = Config::decode(&parameters).unwrap_err().0;
    let found: Vec<_> = mistakes.iter().map(|it| (it.path.to_string(), it.suggestion.as_deref())).collect();
    let expected = [
        ("kind", Some("GpuConfig")),
        ("apiVersion", None),
        ("sharing.strategy", Some("MPS")),
        (r#"sharing.mpsConfig["multi_user"]"#, Some("multiUser")),
        ("sharing.mpsConfig.defaultActiveThreadPercentage", None),
        ("sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.first", None),
        ("sharing.mpsConfig.defaultPerDevicePinnedMemoryLimit.first", Some("10Gi")),
    ];
    assert_eq!(found, expected.map(|(path, suggestion)| (path.to_owned(), suggestion)));
}

#[test]
fn a_percentage_is_any_whole_number_up_to_100() {
    let percentage = |value| {
        let config = Config::decode(&with_mps(json!({"defaultActiveThreadPercentage": value}))).ok()?;
        Some(config.mps()?.thread_percentage?.get())
    };
    assert_eq!([json!(0), json!(50.0), json!(100)].map(percentage), [Some(0), Some(50), Some(100)]);
    assert_eq!([json!(-1), json!(50.5), json!(256), json!("50")].map(percentage), [None; 4]);
}

#[test]
fn a_long_value_is_cut() {
    assert!(complaint(&parameters(&"€".repeat(5000), Value::Null)).len() < 200);
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (-5..120).prop_map(Value::from),
        "[0-9]{1,3}(Gi|m|€)|\\PC{0,4}".prop_map(Value::from),
    ];
    let name = "0|GPU-a|multiUser|default(ActiveThreadPercentage|PinnedDeviceMemoryLimit|PerDevicePinnedMemoryLimit)|\\PC";
    leaf.prop_recursive(2, 8, 3, move |inner| {
        prop::collection::vec((name, inner), 0..3).prop_map(Value::from_iter)
    })
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_input_gives_a_config_of_its_kind_or_a_mistake(settings in any_value()) {
        for parameters in [with_mps(settings.clone()), parameters("MigDeviceConfig", settings.clone()), settings] {
            match Config::decode(&parameters) {
                Ok(config) => prop_assert_eq!(config.kind().name(), &parameters["kind"]),
                Err(mistakes) => prop_assert!(!mistakes.0.is_empty()),
            }
        }
    }
}
