use std::fs;

use testkit::{Plugin, names_in};

use super::setting;
use crate::{NOTHING, host_with};

/// The allowance for the allocator's own variation. A leak of 25 bytes a cycle would exceed it in the long run.
const LEEWAY_KIB: u64 = 2048;

/// Anonymous memory in KiB, and open descriptors. Each is the least of some readings, as other threads come and go.
fn footprint(plugin: &Plugin) -> (u64, usize) {
    let read = |_| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        let status = fs::read_to_string(format!("/proc/{}/status", plugin.id())).unwrap();
        let memory =
            status.split("RssAnon:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap();
        (memory, names_in(format!("/proc/{}/fd", plugin.id())).len())
    };
    (0..20).map(read).reduce(|a: (u64, usize), b| (a.0.min(b.0), a.1.min(b.1))).unwrap()
}

#[test]
fn memory_and_descriptors_are_flat_over_prepare_and_unprepare_cycles() {
    let (host, cycles) = (host_with("l4", 4), setting("CYCLES", 1000));
    let (plugin, kubelet) = host.start(&["--http-endpoint=127.0.0.1:0"]);
    host.wait_for_devices(&["gpu-0", "gpu-1", "gpu-2", "gpu-3"]);
    let mut readings = Vec::new();
    for cycle in 1..=cycles {
        let claim = host.claim(&format!("c{cycle}"), &[&format!("gpu-{}", cycle % 4)]);
        kubelet.prepare(&claim).and_then(|_| kubelet.unprepare(&claim)).unwrap();
        host.delete_claim(&claim);
        if cycle % (cycles / 4) == 0 {
            host.api.forget_history();
            plugin.wait_for_metric(&format!(
                r#"nvidia_dra_requests_total{{driver="gpu.nvidia.com",operation="unprepare"}} {cycle}"#
            ));
            readings.push(footprint(&plugin));
            println!("after {cycle} cycles: (KiB, descriptors) = {:?}", readings.last().unwrap());
        }
    }
    let (first, last) = (readings[0], readings[3]);
    // The API client may keep a connection or two more.
    assert!(last.0 <= first.0 + LEEWAY_KIB && last.1 <= first.1 + 2, "{readings:?}");
    assert_eq!(host.claim_files(), NOTHING);
    assert!(names_in(host.state("locks")).len() < 10);
}
