//! What the plugin tells `status`, and the forms in which operators name a GPU.

use serde_json::{Value, json};
use testkit::{Host, wait_for};

use crate::{host_with, run_on_gpu};

const ANNOTATION: &str = "gpu.nvidia.com/withheld";

/// Waits until the Node lists exactly these GPUs, each as its name and state.
#[track_caller]
fn wait_for_withheld(host: &Host, expected: &[&str]) -> Vec<Value> {
    let listed = || {
        serde_json::from_str::<Vec<Value>>(
            host.node()["metadata"]["annotations"][ANNOTATION].as_str().unwrap_or("[]"),
        )
        .unwrap()
    };
    let short = |gpu: &Value| ["name", "state"].map(|field| gpu[field].as_str().unwrap()).join(" ");
    wait_for("the withheld GPUs", listed, |all| all.iter().map(short).eq(expected.iter().copied()))
}

fn add_annotation(host: &Host, key: &str, value: &str) {
    let mut annotations = host.node()["metadata"]["annotations"].take();
    annotations[key] = value.into();
    host.annotate(annotations);
}

#[test]
fn the_node_lists_each_gpu_that_is_out_of_service_until_it_is_back() {
    let host = host_with("h100", 3);
    host.annotate(json!({"gpu.nvidia.com/exclude": "GPU-2"}));
    let (plugin, _) = host.start(&[]);
    let product =
        host.wait_for_devices(&["gpu-0", "gpu-1"])[0]["attributes"]["productName"]["string"].clone();
    host.sim().update_gpu(1, |gpu| gpu.lost = true).unwrap();
    let excluded = format!("{} excluded", host.sim().state().unwrap().gpus[2].address());
    let listed = wait_for_withheld(&host, &["gpu-1 unhealthy", &excluded]);
    assert_eq!([&listed[0]["product"], &listed[1]["product"]], [&product; 2]);
    testkit::assert_has(listed[0]["reason"].as_str().unwrap(), "the GPU is lost");

    host.sim().repair().unwrap();
    add_annotation(&host, "gpu.nvidia.com/exclude", "");
    wait_for_withheld(&host, &[]);
    assert!(host.node()["metadata"]["annotations"][ANNOTATION].is_null());

    // A plugin that starts during maintenance can't ask NVML for the names.
    add_annotation(&host, "gpu.nvidia.com/maintenance", "true");
    let in_maintenance = ["gpu-0 maintenance", "gpu-1 maintenance", "gpu-2 maintenance"];
    wait_for_withheld(&host, &in_maintenance);
    drop(plugin);
    let mut stale: Value =
        serde_json::from_str(host.node()["metadata"]["annotations"][ANNOTATION].as_str().unwrap()).unwrap();
    stale[0]["state"] = "excluded".into();
    add_annotation(&host, ANNOTATION, &stale.to_string());
    let _running = host.start(&[]);
    assert_eq!(wait_for_withheld(&host, &in_maintenance)[0]["product"], product);
}

#[test]
fn a_node_whose_driver_fails_lists_the_gpus_on_its_bus() {
    let host = host_with("l4", 1);
    host.sim().fail("nvmlInit", gpu_sim::Effect::Unknown, None).unwrap();
    let _running = host.start(&[]);
    testkit::assert_has(
        wait_for_withheld(&host, &["0000:1a:00.0 unhealthy"])[0]["product"].as_str().unwrap(),
        "L4",
    );
}

#[test]
fn an_exclusion_takes_each_form_however_many_entries_come_before_it() {
    let host = host_with("l4", 5);
    let junk = String::from_iter((0..300).map(|number| format!("GPU-typo{number},")));
    let address = |gpu: usize| host.sim().state().unwrap().gpus[gpu].address();
    let forms = format!("GPU-0, {}; {},0000{},", host.uuid(1), &address(2)[5..], address(3)).to_uppercase();
    host.annotate(json!({"gpu.nvidia.com/exclude": junk + &forms, "gpu.nvidia.com/repaired": "gpu-9@1"}));
    let _running = host.start(&[]);
    host.wait_for_devices(&["gpu-4"]);
    host.wait_for_event(r#"repaired has "gpu-9@1", which is the name, UUID or PCI address of no GPU"#);
}

#[test]
fn a_layout_and_a_reset_take_an_address_and_a_repartition_raises_an_event() {
    let host = host_with("h100", 2);
    host.annotate(
        json!({"gpu.nvidia.com/mig-layout": "1B:00.0=7g.80gb,", "gpu.nvidia.com/reset": "0000:1A:00.0@1"}),
    );
    let _running = host.start(&["--mig-layout-mode=apply"]);
    host.wait_for_event("gpu-1 has been repartitioned, and has gpu-1-mig-7g80gb-0-0");
    testkit::wait_until("the reset", || host.sim().state().unwrap().gpus[0].resets == 1);
}

#[test]
fn with_masked_parameters_a_node_has_only_the_gpus_whose_device_nodes_exist() {
    let host = host_with("l4", 2);
    std::fs::remove_file(host.path("root/dev/nvidia0")).unwrap();
    host.annotate(json!({ANNOTATION: "damaged"}));
    let _running = host.start(&["--mask-nvidia-driver-params"]);
    host.wait_for_devices(&["gpu-1"]);
    testkit::wait_until("the annotation's end", || {
        host.node()["metadata"]["annotations"][ANNOTATION].is_null()
    });
}

#[test]
fn a_claims_status_has_its_memory_and_says_when_its_gpu_is_idle() {
    let host = host_with("h100", 1);
    let ((plugin, kubelet), claim) = (host.start(&["--idle-time=1"]), host.claim("job", &["gpu-0"]));
    let pod = host.run_pod(&claim);
    kubelet.prepare(&claim).unwrap();
    let path = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaims/job";
    let data = || host.api.get(path).unwrap()["status"]["devices"][0]["data"].clone();
    wait_for("the idle time", data, |data| data["idleSince"].is_string());

    drop(plugin);
    let calls = |verb: &str| {
        host.api.requests().iter().filter(|line| line.starts_with(verb) && line.contains(path)).count()
    };
    let (reads, writes) = (calls("GET"), calls("PUT"));
    let _running = host.start(&["--idle-time=1"]);
    testkit::wait_until("the check of the status", || calls("GET") > reads);
    run_on_gpu(&host, 0, None, &pod, 2048);
    wait_for("the work", data, |data| data["idleSince"].is_null() && data["memoryUsedMiB"] == 2048);
    assert_eq!(calls("PUT"), writes + 1, "the restart has written nothing");
}
