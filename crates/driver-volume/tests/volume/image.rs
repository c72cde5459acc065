use driver_volume::{ImageConfig, ImageError, MAX_IMAGE_CONFIG_BYTES};
use proptest::prelude::*;
use serde_json::{Value, json};
use testkit::assert_has;

use crate::seeded;

fn parse(document: &Value) -> Result<ImageConfig, ImageError> {
    ImageConfig::parse(document.to_string().as_bytes())
}

fn environment(env: &[&str]) -> [String; 2] {
    parse(&json!({"config": {"Env": env}})).unwrap().environment().map(|(_, value)| value)
}

#[test]
fn the_variable_decides_and_otherwise_the_label() {
    let label = json!({"com.nvidia.volumes.needed": "nvidia_driver"});
    for (env, labels, needed) in [
        (json!(["NVIDIA_VISIBLE_DEVICES=all"]), json!(null), true),
        (json!(["NVIDIA_VISIBLE_DEVICES=none"]), json!({}), true),
        (json!(["NVIDIA_VISIBLE_DEVICES="]), label.clone(), false),
        (json!(["NVIDIA_VISIBLE_DEVICES=all", "NVIDIA_VISIBLE_DEVICES=void"]), label.clone(), false),
        (json!(["NVIDIA_VISIBLE_DEVICES_2=all"]), json!({}), false),
        (json!(null), label, true),
    ] {
        let config = json!({"Env": env, "Labels": labels});
        for document in [json!({"config": config}), json!([{"Config": config}]), config] {
            assert_eq!(parse(&document).unwrap().needs_driver(), needed, "{document}");
        }
    }
}

#[test]
fn the_volume_comes_after_the_images_entries_and_only_once() {
    let all = "/usr/local/cuda/compat:/usr/local/nvidia/lib:/usr/local/nvidia/lib64";
    assert_eq!(environment(&["PATH=/bin", "LD_LIBRARY_PATH="]), ["/bin:/usr/local/nvidia/bin", all]);
    assert_eq!(
        environment(&["PATH=/usr/local/nvidia/bin/:/bin", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/app"]),
        [
            "/usr/local/nvidia/bin/:/bin",
            "/usr/local/nvidia/lib64:/app:/usr/local/cuda/compat:/usr/local/nvidia/lib"
        ]
    );
    assert_has(&environment(&[])[0], "/usr/bin:/sbin:/bin:/usr/local/nvidia/bin");
}

#[test]
fn other_documents_are_refused_with_what_to_give_instead() {
    for document in [
        json!({"config": {"digest": "d"}, "layers": []}),
        json!([]),
        json!({"kind": "Pod"}),
        json!({"Env": "A=1"}),
        json!(7),
    ] {
        assert_has(parse(&document).unwrap_err().to_string(), "docker inspect");
    }
    assert!(matches!(ImageConfig::parse(&vec![b' '; MAX_IMAGE_CONFIG_BYTES + 1]), Err(ImageError::TooLarge)));
    assert!(ImageConfig::parse("\u{feff}{\"config\": null}\r\n".as_bytes()).is_ok());
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_images_entries_stay_and_a_second_pass_adds_nothing(own in "(/usr/local/nvidia/(bin|lib)|[:/a=é ]){0,6}") {
        let once = environment(&[&format!("PATH={own}"), &format!("LD_LIBRARY_PATH={own}")]);
        prop_assert!(once.iter().all(|list| list.starts_with(&own)));
        prop_assert_eq!(&environment(&[&format!("PATH={}", once[0]), &format!("LD_LIBRARY_PATH={}", once[1])]), &once);
    }
}
