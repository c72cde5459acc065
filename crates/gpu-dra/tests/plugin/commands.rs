//! The commands for hosts without Kubernetes.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use testkit::{assert_has, complaint_of, stdout_of};

use crate::{PROGRAM, each, host_with};

#[test]
fn volume_build_prints_the_path_and_needs_no_loaded_driver() {
    let host = host_with("l4", 1);
    host.sim().update(|state| state.loaded = None).unwrap();
    let build = |root: &str| {
        let mut command = Command::new(PROGRAM);
        command.current_dir(host.path("")).args([
            "volume",
            "build",
            "--driver-root",
            root,
            "--output",
            "out put",
        ]);
        command
    };
    let path = stdout_of(&mut build("root"));
    assert!(Path::new(path.trim_end()).join("lib64/libcuda.so.1").is_file(), "{path}");
    assert_has(complaint_of(&mut build("root/etc")), "/usr/lib64: does not exist");
}

#[test]
fn volume_env_prints_an_env_file_or_json() {
    let directory = tempfile::tempdir().unwrap();
    let env = |config: Value, flags: &[&str]| {
        fs::write(directory.path().join("image.json"), config.to_string()).unwrap();
        let mut command = Command::new(PROGRAM);
        command.args(["volume", "env"]).arg(directory.path().join("image.json")).args(flags);
        command
    };
    let image = |path: &str| json!({"config": {"Env": ["NVIDIA_VISIBLE_DEVICES=all", path]}});
    let expected = "# The image asks for the NVIDIA driver.\nPATH=/bin:/usr/local/nvidia/bin\n\
                    LD_LIBRARY_PATH=/usr/local/cuda/compat:/usr/local/nvidia/lib:/usr/local/nvidia/lib64\n";
    assert_eq!(stdout_of(&mut env(image("PATH=/bin"), &[])), expected);

    let plain: Value =
        serde_json::from_str(&stdout_of(&mut env(json!({"config": {}}), &["-o", "json"]))).unwrap();
    assert_eq!(plain, json!({"needsDriver": false, "env": {}}));
    assert_has(complaint_of(&mut env(image("PATH=/bin\nLD_PRELOAD=/evil"), &[])), "line break");
    assert_has(complaint_of(&mut env(json!({"layers": []}), &[])), "image.json: this is an image manifest");
}

#[test]
fn cdi_generate_writes_the_plugins_edits_under_the_usual_names() {
    let host = host_with("h100", 2);
    let (_plugin, kubelet) = host.start(&[]);
    kubelet.prepare(&host.claim("a", &["gpu-1"])).unwrap();
    let base = host.specs().into_iter().find(|spec| spec["kind"] == "k8s.gpu.nvidia.com/device").unwrap();

    let generate = || {
        let mut command = host.command();
        command.args(["cdi", "generate", "--volume-root"]).arg(host.state(""));
        command
    };
    let spec: Value = serde_json::from_str(&stdout_of(&mut generate())).unwrap();
    assert_eq!((&spec["kind"], &spec["containerEdits"]), (&json!("nvidia.com/gpu"), &base["containerEdits"]));
    assert_eq!(each(&spec["devices"], "name"), ["0", &host.uuid(0), "1", &host.uuid(1), "all"]);
    assert_eq!(spec["devices"][2]["containerEdits"], base["devices"][1]["containerEdits"]);
    assert_eq!(spec["devices"][4]["containerEdits"]["deviceNodes"].as_array().unwrap().len(), 6);

    stdout_of(generate().arg("--output").arg(host.path("out/nvidia.yaml")));
    let written = cdi::Spec::parse(&fs::read(host.path("out/nvidia.yaml")).unwrap()).unwrap();
    assert_eq!(serde_json::to_value(written).unwrap(), spec);
    assert_has(complaint_of(generate().args(["--output", "nvidia.yml"])), "must end in .json or .yaml");
}
