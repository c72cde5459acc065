//! The real kernel's VFIO, on QEMU's `edu` devices. Two of them show NVIDIA's vendor ID in sysfs.
//!
//! The first is also a simulated GPU, for which `pci-stub` plays NVIDIA's driver. The third has two functions, and the
//! administrator has bound both to `vfio-pci`. The second is someone else's.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::time::Duration;

use gpu_sim::Iommu;
use serde_json::json;
use testkit::{Claim, Host, assert_has, names_in, stdout_of, wait_for, wait_until};

use crate::engine::Setting::Privileged;
use crate::engine::{STACKS, container};
use crate::node::Node;

const GPU: &str = "0000:01:00.0";
const FOREIGN: &str = "0000:02:00.0";
const RESERVED: [&str; 2] = ["0000:03:00.0", "0000:03:00.1"];
const INVERSE: &str = "edcba987";
const FLAGS: [&str; 4] =
    ["--feature-gates=PassthroughSupport=true", "--sys-root=/sys", "--host-root=/", "--nvml-timeout=15"];

fn sh(script: &str) -> String {
    stdout_of(Command::new("sh").args(["-ec", script])).trim().into()
}

fn bind(address: &str, driver: &str) {
    sh(&format!(
        "cd /sys/bus/pci; echo {driver} >devices/{address}/driver_override; echo {address} >drivers_probe"
    ));
}

/// The device's driver, and its override.
fn driver(address: &str) -> String {
    sh(&format!(
        "cd /sys/bus/pci/devices/{address}; echo $(basename $(readlink driver || echo none)) $(cat driver_override)"
    ))
}

fn group(address: &str) -> String {
    sh(&format!("basename $(readlink /sys/bus/pci/devices/{address}/iommu_group)"))
}

fn host() -> Host {
    static DISGUISED: Once = Once::new();
    DISGUISED.call_once(|| {
        sh(&format!(
            "echo 0x10de >/run/vendor; echo 0x030200 >/run/class; modprobe pci-stub; cd /sys/bus/pci/devices
             for card in {GPU} {}; do mount --bind /run/vendor $card/vendor; mount --bind /run/class $card/class; done",
            RESERVED[0]
        ));
        bind(GPU, "pci-stub");
    });
    let host = Node::host_with(1);
    host.sim().update_gpu(0, |gpu| gpu.bus = 1).and_then(|()| host.sim().set_iommu(Iommu::Legacy)).unwrap();
    host
}

fn claim(host: &Host, name: &str, device: &str) -> Claim {
    let parameters = json!({"apiVersion": "resource.nvidia.com/v1beta1", "kind": "VfioDeviceConfig", "iommu": {"enableAPIDevice": true}});
    let config =
        json!({"source": "FromClaim", "opaque": {"driver": "gpu.nvidia.com", "parameters": parameters}});
    host.claim_with(name, json!({"results": [testkit::result("gpu", device)], "config": [config]}))
}

fn wait_for_the_release(host: &Host) {
    wait_until("the release", || {
        [names_in(host.state("claims")), names_in(host.state("vfio"))].concat().is_empty()
    });
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn a_container_reads_its_devices_register_and_opens_no_other_group() {
    let host = host();
    assert!(
        !std::path::Path::new("/sys/bus/pci/drivers/vfio-pci").exists(),
        "the plugin is to load the module"
    );
    let (plugin, kubelet) = Node::start_plugin(&host, &[&FLAGS[..], &["--enforcement=enforce"]].concat());
    plugin.wait_for_log("enforcement is active");
    RESERVED.iter().chain([&FOREIGN]).for_each(|address| bind(address, "vfio-pci"));
    wait_for("the devices", || host.devices().unwrap_or_default(), |devices| devices.len() == 3);

    let vm = claim(&host, "vm", "gpu-vfio-0");
    let node = Node { cdi_ids: kubelet.prepare(&vm).unwrap().remove(0).cdi_ids, plugin, host };
    let try_group = |address: &str| {
        let numbers = sh(&format!("tr : ' ' </sys/class/vfio/{}/dev", group(address)));
        format!("mknod /dev/other c {numbers} 2>&1 && vfio /dev/other {address} 2>&1 || true")
    };
    let own = format!("vfio /dev/vfio/{} {GPU}", group(GPU));
    for stack in STACKS {
        let output = stdout_of(&mut container(&node, stack, &[], &format!("{own}; {}", try_group(FOREIGN))));
        assert!(
            output.starts_with(INVERSE) && output.contains("Operation not permitted"),
            "{stack:?}: {output}"
        );
    }
    // Enforcement keeps even a privileged container off the other GPU, and leaves other vendors' devices alone.
    let privileged = |script: &str| stdout_of(&mut container(&node, STACKS[0], &[Privileged], script));
    wait_for(
        "the guard",
        || privileged(&try_group(RESERVED[0])),
        |output| output.contains("Operation not permitted"),
    );
    assert_eq!(privileged(&format!("{own}; {}", try_group(FOREIGN))), format!("{INVERSE}\n{INVERSE}\n"));

    kubelet.unprepare(&vm).unwrap();
    wait_for_the_release(&node.host);
    assert_eq!(driver(GPU), "pci-stub pci-stub");
    assert!(!node.plugin.log().contains("has no reset of its own"));
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn a_kill_after_any_write_to_sysfs_ends_right() {
    let host = host();
    let (mut _plugin, mut kubelet) = Node::start_plugin(&host, &FLAGS);
    for (in_prepare, in_release) in [(1, 0), (2, 0), (3, 1), (2, 2), (0, 3), (0, 4), (0, 5)] {
        let vm = claim(&host, &format!("vm{in_prepare}{in_release}"), "gpu-vfio-0");
        if in_prepare > 0 {
            host.kill_after_writes(in_prepare);
            assert_eq!(kubelet.prepare_all(std::slice::from_ref(&vm), Duration::from_secs(60)), None);
            assert_eq!(
                driver(GPU),
                ["pci-stub vfio-pci", "none vfio-pci", "vfio-pci vfio-pci"][in_prepare as usize - 1]
            );
            (_plugin, kubelet) = Node::start_plugin(&host, &FLAGS);
        }
        if in_release > 0 {
            kubelet.prepare(&vm).unwrap();
            assert_eq!(sh(&format!("/payload/image/usr/bin/vfio /dev/vfio/{} {GPU}", group(GPU))), INVERSE);
            host.kill_after_writes(in_release);
            kubelet.unprepare(&vm).unwrap_err();
            (_plugin, kubelet) = Node::start_plugin(&host, &FLAGS);
        } else {
            kubelet.unprepare(&vm).unwrap();
        }
        wait_for_the_release(&host);
        assert_eq!(driver(GPU), "pci-stub pci-stub", "after {in_prepare} and {in_release} writes");
    }
}

#[test]
#[ignore = "needs the virtual machine: run hack/test"]
fn an_unbind_that_waits_in_the_kernel_blocks_no_other_claim() {
    let host = host();
    let (_plugin, kubelet) = Node::start_plugin(&host, &FLAGS);
    wait_until("the module", || std::path::Path::new("/sys/bus/pci/drivers/vfio-pci").exists());
    RESERVED.iter().for_each(|address| bind(address, "vfio-pci"));
    let (stuck, other) = (claim(&host, "stuck", "gpu-vfio-1"), claim(&host, "other", "gpu-vfio-0"));
    kubelet.prepare(&stuck).unwrap();
    let mut holder = Command::new("/payload/image/usr/bin/vfio");
    holder.args([&format!("/dev/vfio/{}", group(RESERVED[0])), RESERVED[0], "600"]).stdout(Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    assert_eq!(BufReader::new(holder.stdout.take().unwrap()).lines().next().unwrap().unwrap(), INVERSE);

    kubelet.unprepare(&stuck).unwrap();
    kubelet.prepare(&other).unwrap();
    kubelet.unprepare(&other).unwrap();
    let is_it = |event: &String| event.contains("has not finished the unbind of 0000:03:00.0 from vfio-pci");
    let events = wait_for("the Event", || host.api.events(), |events| events.iter().any(is_it));
    assert_has(
        events.iter().find(|event| is_it(event)).unwrap(),
        format!("process {} (\"vfio\")", holder.id()),
    );

    holder.kill().and_then(|()| holder.wait()).unwrap();
    wait_for_the_release(&host);
    assert_eq!(RESERVED.map(driver), ["vfio-pci vfio-pci"; 2]);
    host.wait_for_event("the GPU at 0000:03:00.0 has no reset of its own");
}
