use std::fs;

use gpu_sim::Hardware;
use serde_json::{Value, json};
use testkit::{Host, assert_has, stdout_of};

use super::{own_nodes, partitions, wait_for_count};
use crate::{NOTHING, PROGRAM, each, host_with};

#[test]
fn a_partition_has_the_go_drivers_name_attributes_and_capacities_and_three_nodes() {
    let host = Host::bare(PROGRAM);
    host.install(&Hardware { minors: vec![2, 0], ..Hardware::new("a100", 2).unwrap() })
        .partition(0, "2g.10gb@2 1g.5gb+me@6")
        .unwrap();
    let (_plugin, kubelet) = host.start(&["--nvidia-driver-root=/run/nvidia/driver"]);
    let devices = host.wait_for_devices(&["gpu-0", "gpu-2-mig-2g10gb-14-2", "gpu-2-mig-1g5gb-me-20-6"]);

    let uuid = gpu_sim::model::mig::uuid(&host.uuid(0), 4, 0);
    let mut attributes = devices[0]["attributes"].clone();
    for (name, value) in [
        ("type", "mig"),
        ("uuid", &uuid),
        ("parentUUID", &host.uuid(0)),
        ("profile", "2g.10gb"),
        ("resource.kubernetes.io/pciBusID", "0000:1a:00.0"),
    ] {
        attributes[name] = json!({"string": value});
    }
    let capacity: Value = [
        ("memory", "9984Mi"),
        ("multiprocessors", "28"),
        ("copyEngines", "2"),
        ("decoders", "1"),
        ("encoders", "0"),
        ("jpegEngines", "0"),
        ("ofaEngines", "0"),
        ("memorySlice2", "1"),
        ("memorySlice3", "1"),
    ]
    .into_iter()
    .map(|(name, value)| (name, json!({"value": value})))
    .collect();
    assert_eq!((&devices[1]["attributes"], &devices[1]["capacity"]), (&attributes, &capacity));

    // GPU instance 4 of minor 2 has the capability 3 + 135 * 2 + 9 * 4. The host has no such nodes.
    let claim = host.claim("a", &["gpu-2-mig-2g10gb-14-2"]);
    let edits = host.edits(&kubelet.prepare(&claim).unwrap()).unwrap();
    let expected = [
        "/dev/nvidia-caps/nvidia-cap309 510:309",
        "/dev/nvidia-caps/nvidia-cap310 510:310",
        "/dev/nvidia2 195:2",
    ];
    assert_eq!(own_nodes(&edits), expected);
    assert!(
        each(&edits["deviceNodes"], "hostPath").contains(&"/run/nvidia/driver/dev/nvidia-caps/nvidia-cap309")
    );
    assert_eq!(edits["env"][1], format!("GPU_DRA_UUID_GPU_2_MIG_2G10GB_14_2={uuid}"));

    kubelet.unprepare(&claim).unwrap();
    assert_eq!((host.claim_files(), partitions(&host, 0).len()), (NOTHING.map(String::from).into(), 2));
}

#[test]
fn every_compute_instance_is_a_device_with_its_own_holder() {
    let host = host_with("a100", 1);
    host.sim().partition(0, "3g.20gb@4:1+2 2g.10gb@0: 1g.5gb@2").unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    let names = ["gpu-0-mig-1g5gb-19-2", "gpu-0-mig-1c3g20gb-9-4-ci0", "gpu-0-mig-2c3g20gb-9-4-ci1"];
    let shared = &host.wait_for_devices(&names)[2];
    assert_eq!(
        (&shared["attributes"]["profile"]["string"], &shared["capacity"]["multiprocessors"]["value"]),
        (&json!("2c.3g.20gb"), &json!("28"))
    );

    let nodes = names
        .map(|name| own_nodes(&host.edits(&kubelet.prepare(&host.claim(name, &[name])).unwrap()).unwrap()));
    assert_eq!(
        nodes[1][..2],
        ["/dev/nvidia-caps/nvidia-cap21 510:21", "/dev/nvidia-caps/nvidia-cap22 510:22"]
    );
    assert_eq!(
        nodes[2][..2],
        ["/dev/nvidia-caps/nvidia-cap21 510:21", "/dev/nvidia-caps/nvidia-cap23 510:23"]
    );
    assert_has(kubelet.prepare(&host.claim("rival", &[names[2]])).unwrap_err(), "is held by claim");
    assert_has(kubelet.prepare(&host.claim("whole", &["gpu-0"])).unwrap_err(), "has no device");
}

#[test]
fn outside_changes_appear_and_a_partitioned_gpu_is_never_also_published_whole() {
    let host = host_with("a30", 2);
    let (_plugin, kubelet) = host.start(&[]);
    host.wait_for_devices(&["gpu-0", "gpu-1"]);
    host.sim().partition(1, "2g.12gb@0 1g.6gb@2").unwrap();
    host.wait_for_devices(&["gpu-0", "gpu-1-mig-2g12gb-5-0", "gpu-1-mig-1g6gb-14-2"]);
    let held = kubelet.prepare(&host.claim("a", &["gpu-1-mig-2g12gb-5-0"])).unwrap();
    let edits = host.edits(&held);

    host.sim().partition(1, "2g.12gb@0 2g.12gb+me@2").unwrap();
    host.wait_for_devices(&["gpu-0", "gpu-1-mig-2g12gb-5-0", "gpu-1-mig-2g12gb-me-6-2"]);
    assert_eq!(host.edits(&held), edits);

    // The partition's device nodes may soon be another partition's, so a restarting container must not get them.
    host.sim().partition(1, "").unwrap();
    host.wait_for_devices(&["gpu-0"]);
    assert_eq!(host.edits(&held), None);
}

#[test]
fn a_malformed_capability_file_costs_that_partition_alone() {
    let host = host_with("h100", 1);
    host.sim().partition(0, "1g.10gb@0 1g.10gb@1 1g.10gb@2 1g.10gb@3").unwrap();
    let file = |path| host.path("root/proc/driver/nvidia/capabilities/gpu0/mig").join(path);
    fs::write(file("gi7/ci0/access"), "DeviceFileMinor: many\n").unwrap();
    // That minor would let a container manage every partition.
    fs::write(file("gi8/access"), "DeviceFileMinor: 1\nDeviceFileMode: 292\n").unwrap();
    fs::remove_dir_all(file("gi9")).unwrap();
    let (plugin, _) = host.start(&[]);

    host.wait_for_devices(&["gpu-0-mig-1g10gb-19-3"]);
    for path in ["gi7/ci0/access", "gi8/access", "gi9/ci0/access"] {
        plugin.wait_for_log(file(path).to_str().unwrap());
    }
    host.sim().repair().unwrap();
    wait_for_count(&host, 4);
}

#[test]
fn the_commands_show_partitions_too() {
    let host = host_with("h100", 2);
    host.sim().partition(1, "4g.40gb 3g.40gb").unwrap();
    assert_has(stdout_of(host.command().arg("devices")), "gpu-1-mig-3g40gb-9-4  3g.40gb");
    let spec = stdout_of(host.command().args(["cdi", "generate", "--volume-root"]).arg(host.path("kept")));
    let devices = &serde_json::from_str::<Value>(&spec).unwrap()["devices"];
    assert_eq!(each(devices, "name").into_iter().step_by(2).collect::<Vec<_>>(), ["0", "1:0", "1:1", "all"]);
}
