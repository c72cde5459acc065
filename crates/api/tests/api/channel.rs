use api::ChannelConfig;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn parameters(change: Value) -> Value {
    let mut parameters = ChannelConfig { domain: "a-1".into(), wants_all: false }.encode();
    parameters.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
    parameters
}

#[test]
fn a_pasted_uid_and_an_empty_mode_are_understood_and_mistakes_are_named() {
    let decode = |change| ChannelConfig::decode(&parameters(change)).map_err(|error| error.to_string());
    assert_eq!(decode(json!({"domainID": " A-1\n", "allocationMode": ""})), decode(json!({})));
    assert!(decode(json!({"allocationMode": "All"})).unwrap().wants_all);
    for (change, message) in [
        (json!({"domainID": null}), "domainID is missing"),
        (json!({"domainID": "a,b!=c"}), "metadata.uid"),
        (json!({"allocationMode": "all"}), r#"did you mean "All""#),
        (json!({"channel": 7}), "channel is an unknown field"),
        (json!({"kind": "GpuConfig"}), "must be ComputeDomainChannelConfig"),
    ] {
        let error = decode(change).unwrap_err();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn the_claims_last_config_for_the_request_wins() {
    let config = |source, driver, requests: &[&str], domain| {
        let opaque = json!({"driver": driver, "parameters": parameters(json!({"domainID": domain}))});
        serde_json::from_value(json!({"source": source, "requests": requests, "opaque": opaque})).unwrap()
    };
    let configs = [
        config("FromClaim", "ours", &["x"], "first"),
        config("FromClaim", "ours", &["x"], "last"),
        config("FromClaim", "theirs", &[], "?"),
        config("FromClass", "ours", &[], "class"),
    ];
    let domain = |request| ChannelConfig::for_request("ours", &configs, request).unwrap().unwrap().domain;
    assert_eq!(["x/small", "y"].map(domain), ["last", "class"]);
    assert!(ChannelConfig::for_request("theirs", &configs, "x").is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn an_accepted_uid_is_safe_in_a_label_selector(uid in "[aA1,=! é-]{0,5}") {
        if let Ok(config) = ChannelConfig::decode(&parameters(json!({"domainID": uid}))) {
            prop_assert!(config.domain.chars().all(|c| "a1-".contains(c)));
            prop_assert!(config.domain.starts_with(['a', '1']) && config.domain.ends_with(['a', '1']));
            prop_assert_eq!(ChannelConfig::decode(&config.encode()), Ok(config));
        }
    }
}
