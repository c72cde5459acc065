//! `gpu-dra devices`.

use serde_json::{Value, json};
use testkit::{Host, assert_has, names_in, stdout_of, wait_until, write};

use crate::host_with;

pub fn as_json(host: &Host) -> Value {
    serde_json::from_str(&stdout_of(host.command().args(["devices", "-o", "json"]))).unwrap()
}

fn tree(host: &Host) -> String {
    stdout_of(host.command().arg("devices"))
}

#[test]
fn it_lists_the_gpus_with_their_links_and_changes_nothing() {
    let host = host_with("a30", 2);
    let expected = format!(
        "2 GPUs, driver {}\n\
         ├─ gpu-0  NVIDIA A30  24Gi  0000:1a:00.0  {}  healthy\n\
         │  └─ links: numaNode 0, nvlinkGroup nvlink-0000-1a-00-0, pcieRoot pci0000:18\n\
         └─ gpu-1  NVIDIA A30  24Gi  0000:1b:00.0  {}  healthy\n   \
            └─ links: numaNode 0, nvlinkGroup nvlink-0000-1a-00-0, pcieRoot pci0000:18\n",
        gpu_sim::DEFAULT_DRIVER,
        host.uuid(0),
        host.uuid(1)
    );
    assert_eq!(tree(&host), expected);
    assert_eq!(names_in(host.path("")), ["host", "kubeconfig", "root"]);
    assert!(as_json(&host_with("gb200", 1))["gpus"][0]["links"]["clique"].is_string());
}

#[test]
fn a_partition_has_its_holder_under_it() {
    let host = host_with("h100", 2);
    host.sim().partition(0, "3g.40gb@4").unwrap();
    let (plugin, kubelet) = host.start(&["--feature-gates=DynamicMIG=true"]);
    let claims =
        [host.claim("old", &["gpu-0-mig-3g40gb-9-4"]), host.claim("new", &["gpu-1-mig-1g10gb-19-0"])];
    let _pod = host.run_pod(&claims[0]);
    claims.iter().for_each(|claim| drop(kubelet.prepare(claim).unwrap()));
    plugin.terminate();
    write(host.state("ended/uid-new"), "");

    let tree = tree(&host);
    assert_has(&tree, "healthy\n│     └─ claim default/old, pods old-pod\n└─ gpu-1  ");
    assert_has(&tree, "healthy\n      └─ claim default/new, release pending\n");
    assert_eq!(
        as_json(&host)["gpus"][0]["partitions"][0]["holders"],
        json!([{"namespace": "default", "claim": "old", "uid": "uid-old", "device": "gpu-0-mig-3g40gb-9-4",
            "pods": ["old-pod"], "adminAccess": false, "releasePending": false}])
    );
}

#[test]
fn a_lost_gpu_keeps_its_fault_and_its_holder() {
    let host = host_with("l4", 2);
    let (_plugin, kubelet) = host.start(&[]);
    kubelet.prepare(&host.claim("a", &["gpu-1"])).unwrap();
    host.sim().lose(1).unwrap();
    wait_until("the fault", || tree(&host).contains("fault: the GPU is lost"));
    let gpu = &as_json(&host)["gpus"][1];
    assert_eq!(
        [&gpu["name"], &gpu["seen"], &gpu["holders"][0]["claim"]],
        [&json!("gpu-1"), &json!(false), &json!("a")]
    );
    assert_has(tree(&host), format!("└─ gpu-1  {}  unhealthy\n", host.uuid(1)));
}

#[test]
fn it_opens_no_excluded_gpu_and_none_during_maintenance() {
    let host = host_with("l4", 2);
    let (_plugin, kubelet) = host.start(&[]);
    kubelet.prepare(&host.claim("a", &["gpu-1"])).unwrap();

    host.annotate(json!({"gpu.nvidia.com/exclude": "0000:1a:00.0"}));
    host.wait_for_devices(&["gpu-1"]);
    assert_has(tree(&host), "└─ 0000:1a:00.0  excluded\n");
    assert_eq!(as_json(&host)["devices"].as_array().unwrap().len(), 1);

    host.annotate(json!({"gpu.nvidia.com/maintenance": "true"}));
    host.wait_for_devices(&[]);
    let held = format!("so no GPU was opened\n└─ gpu-1  {}  not seen\n   └─ claim default/a\n", host.uuid(1));
    assert_has(tree(&host), held);
}
