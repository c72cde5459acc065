//! What `matchAttribute` can use, and the order in which the scheduler meets the GPUs.

use gpu_sim::{Hardware, Nvlink};

use super::*;
use crate::{PROGRAM, host_with};

fn strings<'a>(devices: &'a [Value], attribute: &str) -> Vec<Option<&'a str>> {
    devices.iter().map(|device| device["attributes"][attribute]["string"].as_str()).collect()
}

#[test]
fn each_pair_is_a_group_and_a_broken_pair_is_published_first() {
    let host = Host::bare(PROGRAM);
    host.install(&Hardware { nvlink: Nvlink::Pairs, ..Hardware::new("h100", 5).unwrap() });
    let (_plugin, kubelet) = host.start(&[]);
    let devices = host.wait_for_devices(&["gpu-4", "gpu-0", "gpu-1", "gpu-2", "gpu-3"]);
    let [low, high] = ["nvlink-0000-1a-00-0", "nvlink-0000-22-00-0"].map(Some);
    assert_eq!(strings(&devices, "nvlinkGroup"), [None, low, low, high, high]);
    assert_eq!(strings(&devices, "clique"), [None; 5]);

    let claim = host.claim("a", &["gpu-3"]);
    kubelet.prepare(&claim).unwrap();
    host.wait_for_devices(&["gpu-4", "gpu-2", "gpu-3", "gpu-0", "gpu-1"]);
    finish(&host, &kubelet, &[&claim], &[UNTOUCHED; 5]);
}

#[test]
fn whole_gpus_have_the_clique_beside_root_and_numa_node_and_partitions_have_no_link() {
    let host = host_with("gb200", 3);
    host.sim().partition(2, "7g.186gb").unwrap();
    let _running = host.start(&[]);
    let mut devices = crate::mig::wait_for_count(&host, 3);
    devices.sort_by_key(|device| device["name"].to_string());
    let labels = testkit::wait_for("the labels", || host.labels(), Value::is_object);
    let clique = Some(labels["nvidia.com/gpu.clique"].as_str().unwrap());

    assert_eq!(strings(&devices, "clique"), [clique, clique, None]);
    assert_eq!(strings(&devices, "nvlinkGroup"), [Some("nvswitch"), Some("nvswitch"), None]);
    assert!(strings(&devices, "resource.kubernetes.io/pcieRoot").iter().all(Option::is_some));
    assert!(
        devices.iter().all(|device| device["attributes"]["resource.kubernetes.io/numaNode"]["int"].is_u64())
    );
}
