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
    for line in ["example.com/note: 'on'", r#""no": '0000:00:01.0'"#, "- name: '0'"] {
        assert!(yaml.contains(line), "{line} is not in:\n{yaml}");
    }
}

#[test]
fn values_and_keys_that_yaml_1_1_would_read_as_another_type_are_quoted() {
    let keys = [
        "on",
        "Off",
        "no",
        "YES",
        "y",
        "N",
        "true",
        "null",
        "1",
        "1.5",
        "1e3",
        "0o7",
        "017",
        "0x1f",
        "0b1",
        "1_000",
        "2001-12-14",
    ];
    let values_only = ["0:1", "1:30", "~", "", ".inf", "-1", "<<", "="];
    let mut spec = plain_spec();
    spec.annotations = keys.map(|key| (key.into(), key.into())).into();
    spec.annotations.extend(values_only.iter().zip(0..).map(|(value, i)| (format!("v{i}"), (*value).into())));

    let yaml = spec.render(Format::Yaml).unwrap();
    let quoted_keys = keys.map(|key| format!("  \"{key}\": '{key}'\n"));
    for part in quoted_keys.into_iter().chain(values_only.map(|value| format!(": '{value}'\n"))) {
        assert!(yaml.contains(&part), "{part} is not in:\n{yaml}");
    }
    assert_eq!(Spec::parse(yaml.as_bytes()).unwrap(), spec);
}

#[test]
fn characters_that_yaml_parsers_refuse_or_fold_are_escaped_in_both_formats() {
    for c in ('\u{7f}'..='\u{9f}').chain(['\u{2028}', '\u{2029}', '\u{feff}', '\u{fffe}', '\u{ffff}']) {
        let mut spec = plain_spec();
        spec.container_edits.env.push(format!("A=before {c} after"));
        for format in [Format::Json, Format::Yaml] {
            let text = spec.render(format).unwrap();
            assert!(text.is_ascii() && !text.contains(c), "{c:?} is not escaped in:\n{text}");
            assert_eq!(serde_saphyr::from_str::<Spec>(&text).unwrap(), spec);
        }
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
