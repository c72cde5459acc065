//! Resets on a node where `nvidia-persistenced` and DCGM have every GPU open.

use std::sync::atomic::{AtomicBool, Ordering};

use gpu_sim::Daemon;
use serde_json::json;
use testkit::{Host, Pod, link, wait_until, write};

use super::{RESET, ask_for_reset, resets};
use crate::host_with;

const DCGM: &str = "nvidia.com/gpu.deploy.dcgm";
const EXPORTER: &str = "nvidia.com/gpu.deploy.dcgm-exporter";

/// Runs a daemon while `runs` says so, and shows its open GPUs in the host's `/proc`, until `test` returns.
fn with_daemon(
    host: &Host,
    daemon: Daemon,
    process: &Pod,
    runs: impl Fn() -> bool + Sync,
    test: impl FnOnce(),
) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::SeqCst);
        }
    }
    let (is_done, mut gpus) = (AtomicBool::new(false), None);
    let mut update = || {
        gpus = runs().then(|| gpus.take().unwrap_or_else(|| host.sim().start_daemon(daemon).unwrap()));
        let open = gpus.as_mut().map(|gpus| gpus.update().unwrap()).unwrap_or_default();
        for minor in 0..2 {
            let descriptor = process.process.join(format!("fd/{minor}"));
            match (open.contains(&minor), descriptor.is_symlink()) {
                (true, false) => link(descriptor, host.path(format!("root/dev/nvidia{minor}"))),
                (false, true) => std::fs::remove_file(descriptor).unwrap(),
                _ => {}
            }
        }
    };
    update();
    std::thread::scope(|scope| {
        let _stop = Stop(&is_done);
        scope.spawn(|| {
            while !is_done.load(Ordering::SeqCst) {
                update();
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        });
        test();
    });
}

#[test]
fn persistence_is_turned_off_for_that_gpu_and_dcgm_is_paused_and_both_come_back() {
    let host = host_with("h100", 2);
    let labels = json!({DCGM: "true", EXPORTER: "false"});
    host.label(labels.clone());
    let [persistenced, dcgm] = [Daemon::Persistenced, Daemon::Dcgm]
        .map(|daemon| host.start_named_process("gpu-operator", "a", daemon.process_name()));
    write(persistenced.process.join("cgroup"), "0::/system.slice/nvidia-persistenced.service\n");
    let other_has_persistence = || {
        assert!(host.sim().state().unwrap().gpus[1].persistence);
        host.labels()[DCGM] == "true"
    };
    with_daemon(
        &host,
        Daemon::Persistenced,
        &persistenced,
        || true,
        || {
            with_daemon(&host, Daemon::Dcgm, &dcgm, other_has_persistence, || {
                let _running = host.start(&[RESET, "--gpu-clique-label-enabled=false"]);
                host.wait_for_devices(&["gpu-0", "gpu-1"]);
                host.sim().xid(0, 119).unwrap();
                host.wait_for_event("gpu-0 has recovered");
                wait_until("DCGM's return", || host.labels() == labels);
                assert!(resets(&host) == [1, 0] && host.sim().state().unwrap().gpus[0].persistence);
            });
        },
    );
}

#[test]
fn a_dcgm_that_no_label_stops_is_named() {
    let host = host_with("h100", 2);
    let dcgm = host.start_named_process("monitoring", "dcgm", Daemon::Dcgm.process_name());
    with_daemon(
        &host,
        Daemon::Dcgm,
        &dcgm,
        || true,
        || {
            let _running = host.start(&[RESET]);
            host.wait_for_devices(&["gpu-0", "gpu-1"]);
            host.sim().xid(0, 119).unwrap();
            host.wait_for_event("(\"nv-hostengine\") in pod monitoring/dcgm has it open");
            assert_eq!(resets(&host), [0, 0]);
        },
    );
}

#[test]
fn a_gpu_is_not_reset_if_dcgm_cannot_be_paused() {
    let host = host_with("h100", 2);
    let dcgm = host.start_named_process("gpu-operator", "a", Daemon::Dcgm.process_name());
    with_daemon(
        &host,
        Daemon::Dcgm,
        &dcgm,
        || true,
        || {
            let ((plugin, kubelet), claim) =
                (host.start(&["--gpu-clique-label-enabled=false"]), host.claim("a", &["gpu-0"]));
            kubelet.prepare(&claim).unwrap();
            ask_for_reset(&host, "gpu-0");
            host.label(json!({DCGM: "true"}));
            host.wait_for_devices(&["gpu-1"]);
            host.api.break_path(&format!("/api/v1/nodes/{}", testkit::NODE), 403);
            kubelet.unprepare(&claim).unwrap();
            plugin.wait_for_log("cannot pause DCGM");
            assert_eq!(resets(&host), [0, 0]);
        },
    );
}

#[test]
fn a_dcgm_that_a_killed_plugin_has_paused_is_resumed_even_if_nvml_does_not_start() {
    let host = host_with("h100", 1);
    host.sim().fail("nvmlInit", gpu_sim::Effect::Unknown, None).unwrap();
    host.label(json!({DCGM: "paused-for-gpu-reset", EXPORTER: "paused-by-someone-else"}));
    let _running = host.start(&["--gpu-clique-label-enabled=false"]);
    wait_until("DCGM's return", || {
        host.labels() == json!({DCGM: "true", EXPORTER: "paused-by-someone-else"})
    });
}
