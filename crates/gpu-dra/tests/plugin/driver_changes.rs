//! The driver changes under a running plugin.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use testkit::{Device, Host, assert_has, names_in, wait_for, wait_until};

use crate::host_with;
use crate::mig::{ON_DEMAND, wait_for_count};

const NEWER: &str = "590.48.01";

fn volume_of(host: &Host, devices: &[Device]) -> PathBuf {
    host.edits(devices).unwrap()["mounts"][0]["hostPath"].as_str().unwrap().into()
}

fn library(host: &Host, name: &str) -> PathBuf {
    host.path("root/usr/lib").join(driver_volume::elf::Machine::NATIVE.triplet()).join(name)
}

#[test]
fn an_upgrade_reaches_new_containers_and_the_old_volume_outlasts_its_claims() {
    let host = host_with("h100", 2);
    let (plugin, kubelet) = host.start(&[]);
    let early = host.claim("early", &["gpu-0"]);
    let devices = kubelet.prepare(&early).unwrap();
    let old = volume_of(&host, &devices);

    // The package is upgraded, but the module is still the old one.
    host.sim().install(&NEWER.parse().unwrap()).unwrap();
    plugin.wait_for_log("serving the saved copy of driver 580.95.05: the host's files are 590.48.01");
    assert_eq!(volume_of(&host, &kubelet.prepare(&early).unwrap()), old);

    // The module is reloaded. A container that restarts uses the same IDs, with no prepare.
    host.sim().update(|state| state.loaded = Some(NEWER.into())).unwrap();
    let new = wait_for("the new volume", || volume_of(&host, &devices), |volume| *volume != old);
    assert!(new.join(format!("lib64/libcuda.so.{NEWER}")).is_file());
    let version = || host.devices().unwrap()[0]["attributes"]["driverVersion"]["version"].clone();
    wait_for("the new version in the slice", version, |version| version == "590.48.1");

    wait_for("the old volume's retirement", || names_in(host.state("retired")), |retired| retired.len() == 1);
    kubelet.prepare(&host.claim("late", &["gpu-1"])).unwrap();
    drop(plugin);
    let (_plugin, kubelet) = host.start(&[]);
    std::thread::sleep(Duration::from_secs(5));
    assert!(old.join("lib64/libcuda.so.1").is_file());

    kubelet.unprepare(&early).unwrap();
    wait_until("the old volume's removal", || !old.exists());
    assert!(new.exists());
}

#[test]
fn files_newer_than_the_module_with_no_saved_copy_withdraw_the_gpus() {
    let host = host_with("h100", 1);
    host.sim().install(&NEWER.parse().unwrap()).unwrap();
    let (plugin, _) = host.start(&[]);
    plugin.wait_for_log("kernel module is version 580.95.05, but the driver's files are 590.48.01");
    host.wait_for_devices(&[]);

    host.sim().reboot().unwrap();
    host.wait_for_devices(&["gpu-0"]);
}

#[test]
fn a_half_removed_driver_does_not_replace_the_whole_volume() {
    let host = host_with("h100", 1);
    let (plugin, kubelet) = host.start(&[]);
    let devices = kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap();
    fs::remove_file(library(&host, "libcuda.so.580.95.05")).unwrap();
    // Another package of the upgrade has been unpacked already.
    fs::write(host.path("root/usr/bin/nvidia-smi"), "the next version's").unwrap();
    plugin.wait_for_log("some of its files are gone from the host");
    std::thread::sleep(Duration::from_secs(2));
    assert!(volume_of(&host, &devices).join("lib64/libcuda.so.1").is_file());
}

#[test]
fn while_the_driver_has_no_libcuda_that_is_reported_and_no_container_starts() {
    let host = host_with("h100", 1);
    let cuda = library(&host, "libcuda.so.580.95.05");
    fs::rename(&cuda, host.path("aside")).unwrap();
    let (plugin, kubelet) = host.start(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "the driver has no libcuda");
    plugin.wait_for_log("CUDA needs lib64/libcuda.so.1, which the driver lacks");

    fs::rename(host.path("aside"), cuda).unwrap();
    let devices = wait_for("a prepare", || kubelet.prepare(&claim), Result::is_ok).unwrap();
    assert!(volume_of(&host, &devices).join("lib64/libcuda.so.1").is_file());
}

#[test]
fn a_deleted_volume_and_hook_are_made_again() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[]);
    let cuda =
        volume_of(&host, &kubelet.prepare(&host.claim("a", &["gpu-0"])).unwrap()).join("lib64/libcuda.so.1");
    for victim in [host.state("volumes"), host.state("gpu-dra-setup-hook"), cuda.clone()] {
        fs::rename(&victim, tempfile::tempdir_in(host.path("")).unwrap().path().join("gone")).unwrap();
        wait_until("the repair", || cuda.is_file() && host.state("gpu-dra-setup-hook").is_file());
    }
}

#[test]
fn without_nvidia_uvm_no_gpu_is_published_and_the_reason_is_given() {
    let host = host_with("h100", 1);
    fs::remove_file(host.path("root/usr/bin/nvidia-modprobe")).unwrap();
    host.sim().update(|state| state.uvm_loaded = false).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&[]);
    let claim = host.claim("a", &["gpu-0"]);
    assert_has(
        kubelet.prepare(&claim).unwrap_err(),
        "nvidia-uvm module, which is not loaded: the driver has no nvidia-modprobe",
    );

    host.sim().update(|state| state.uvm_loaded = true).unwrap();
    host.wait_for_devices(&["gpu-0"]);
    kubelet.prepare(&claim).unwrap();
}

#[test]
fn a_node_that_returns_with_a_new_driver_waits_for_its_turn_and_then_publishes() {
    let host = host_with("h100", 2);
    let (plugin, _) = host.start(&[ON_DEMAND]);
    wait_for_count(&host, 52);
    assert!(!plugin.log().contains("take turns"));
    drop(plugin);
    host.sim().install(&NEWER.parse().unwrap()).and_then(|()| host.sim().reboot()).unwrap();
    host.api.wipe_slices();

    let (started, (plugin, _)) = (Instant::now(), host.start(&[ON_DEMAND]));
    wait_for_count(&host, 52);
    // The node's name gives it that turn.
    assert_has(plugin.log(), "this one waits 2.8s");
    assert!(
        started.elapsed() > Duration::from_millis(2750),
        "the GPUs were published before the node's turn"
    );
    assert_eq!(host.devices().unwrap()[0]["attributes"]["driverVersion"]["version"], "590.48.1");
}
