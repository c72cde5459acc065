use cdi::{Format, ParseError, Spec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::plain_spec;

fn every_field() -> Value {
    json!({
        "cdiVersion": "1.1.0",
        "kind": "example.com/gpu",
        "annotations": {"example.com/note": "on", "no": "0000:00:01.0"},
        "devices": [{"name": "0", "annotations": {"a": "b"}, "containerEdits": {"intelRdt": {"schemata": []}}}],
        "containerEdits": {
            "env": ["A="],
            "deviceNodes": [{"path": "/dev/a", "hostPath": "/host/a", "type": "c", "major": 195, "minor": 1,
                             "fileMode": 438, "permissions": "none", "uid": 0, "gid": 44}],
            "netDevices": [{"hostInterfaceName": "ib0", "name": "net1"}],
            "hooks": [{"hookName": "createContainer", "path": "/h", "args": ["h"], "env": ["B=1"], "timeout": 5}],
            "mounts": [{"hostPath": "/a", "containerPath": "/b", "options": ["bind"], "type": "bind"}],
            "intelRdt": {"closID": "/", "l3CacheSchema": "L3:0=f", "memBwSchema": "MB:0=20",
                         "schemata": ["L3:0=f"], "enableMonitoring": true},
            "additionalGids": [44],
        },
    })
}

#[test]
fn every_field_survives_both_formats() {
    let spec = Spec::parse(every_field().to_string().as_bytes()).unwrap();
    for format in [Format::Json, Format::Yaml] {
        assert_eq!(serde_saphyr::from_str::<Value>(&spec.render(format).unwrap()).unwrap(), every_field());
    }
}

#[test]
fn empty_fields_are_left_out() {
    let expected = r#"{"cdiVersion":"1.1.0","kind":"example.com/gpu","devices":[{"name":"d0","containerEdits":{"env":["A=1"]}}]}"#;
    assert_eq!(plain_spec().render(Format::Json).unwrap().trim_end(), expected);
}

#[test]
fn strings_stay_strings_for_yaml_1_1_readers() {
    let yaml = Spec::parse(every_field().to_string().as_bytes()).unwrap().render(Format::Yaml).unwrap();
    for line in [r#""example.com/note": "on""#, r#""no": "0000:00:01.0""#, r#"- name: "0""#] {
        assert!(yaml.contains(line), "{line} is not in:\n{yaml}");
    }
}

#[test]
fn a_byte_order_mark_crlf_and_a_v_prefix_are_accepted() {
    let yaml = plain_spec().render(Format::Yaml).unwrap().replace('\n', "\r\n").replace("1.1.0", "v1.1.0");
    assert_eq!(Spec::parse(format!("\u{feff}{yaml}").as_bytes()).unwrap(), plain_spec());
}

#[test]
fn unusable_text_is_refused_with_its_cause() {
    let json = plain_spec().render(Format::Json).unwrap();
    for (text, cause) in [
        (String::new(), "end of input"),
        ("{}".into(), "cdiVersion"),
        (json.replace("env", "environment"), "unknown field `environment`"),
        (json.replace("1.1.0", "2.0.0"), "unknown cdiVersion"),
        (json.replace("A=1", "A"), "is not KEY=VALUE"),
    ] {
        let error = Spec::parse(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert!(matches!(Spec::parse(&vec![b' '; cdi::MAX_SPEC_BYTES + 1]), Err(ParseError::TooLarge)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_text_stays_text(chars in prop::collection::vec(any::<char>(), 0..12), key in "[a-zA-Z0-9]{1,4}") {
        let text = String::from_iter(chars);
        let mut spec = plain_spec();
        spec.container_edits.env.push(format!("A={text}"));
        spec.annotations.insert(key, text);
        for format in [Format::Json, Format::Yaml] {
            // As a runtime does it: one YAML parser for both.
            prop_assert_eq!(&serde_saphyr::from_str::<Spec>(&spec.render(format).unwrap()).unwrap(), &spec);
        }
    }

    #[test]
    fn a_damaged_spec_is_refused_or_valid(at in any::<prop::sample::Index>(), byte: u8) {
        let mut text = every_field().to_string().into_bytes();
        *at.get_mut(&mut text) = byte;
        if let Ok(spec) = Spec::parse(&text) {
            prop_assert_eq!(Spec::parse(spec.render(Format::Yaml).unwrap().as_bytes()).unwrap(), spec);
        }
    }
}
