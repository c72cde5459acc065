use super::*;

/// The words of each line of the table at this position after the summary, without its header.
fn rows(scene: &Scene, table: usize) -> Vec<String> {
    let tables = scene.report(&[]).1;
    let lines = tables
        .split("\n\n")
        .nth(table + 1)
        .unwrap()
        .lines()
        .skip(1)
        .filter(|line| !line.starts_with("Slots:"));
    lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

#[test]
fn counters_decide_what_is_free_and_the_picture_shows_it() {
    let scene =
        Scene::default().dynamic_mig_node("a", 4).held(&["a/gpu-1-mig-1g-1", "a/gpu-1-mig-1g-2", "a/gpu-2"]);
    let scene = scene.held(&["a/gpu-3-mig-3g-0", "a/gpu-3-mig-1g-4"]);
    let expected = [
        "a gpu-0 free ........ 1g*7 3g*2 gpu*1",
        "a gpu-1 partly held .[#][#]..... 1g*5 3g*1",
        "a gpu-2 held [########] -",
        "a gpu-3 partly held [####][#]..- 1g*2",
    ];
    assert_eq!(rows(&scene, 0), expected);
}

#[test]
fn existing_partitions_are_drawn_from_their_capacities() {
    let existing = |start: u32| {
        with(partition(0, "1g", start), "capacity", json!({format!("memorySlice{start}"): {"value": "1"}}))
    };
    let devices = [existing(0), existing(2), tainted(existing(3), "gpu.nvidia.com/xid", "NoSchedule")];
    let scene = Scene::default().node("a", devices).held(&["a/gpu-0-mig-1g-0"]);
    assert_eq!(rows(&scene, 0), ["a gpu-0 unhealthy [#]-[.][!] 1g*1 gpu.nvidia.com/xid=79:NoSchedule"]);
}

#[test]
fn only_a_health_taint_with_an_effect_makes_a_gpu_unhealthy() {
    let taints = [
        ("gpu.nvidia.com/gpu-lost", "NoExecute"),
        ("gpu.nvidia.com/hung", "NoSchedule"),
        ("gpu.nvidia.com/xid", "None"),
        ("example.com/repairs", "NoSchedule"),
    ];
    let devices = (8..).zip(taints).map(|(number, (key, effect))| tainted(gpu(number), key, effect));
    let report = Scene::default().node("a", devices).report(&[]).0;
    let states: Vec<_> = report["gpus"].as_array().unwrap().iter().map(|gpu| &gpu["state"]).collect();
    assert_eq!(states, ["unhealthy", "unhealthy", "free", "unavailable"]);
}

#[test]
fn shares_add_up_and_admin_access_takes_nothing() {
    let scene = Scene::default().node("a", [shareable(0), shareable(1), gpu(2)]);
    let scene = scene.held_with("a/gpu-0", share("10Gi")).held_with("a/gpu-0", share("20480Mi"));
    let scene = scene.held_with("a/gpu-1", share("80Gi")).held_with("a/gpu-2", json!({"adminAccess": true}));
    assert_eq!(rows(&scene, 0), ["a gpu-0 partly held memory=50Gi", "a gpu-1 held -", "a gpu-2 free gpu*1"]);
    let expected = [
        "a gpu-0 team/claim-0 share memory=10Gi 10.0Gi GPU-0",
        "a gpu-0 team/claim-1 share memory=20Gi 20.0Gi GPU-0",
        "a gpu-1 team/claim-2 share memory=80Gi 80.0Gi GPU-1",
        "a gpu-2 team/claim-3 admin - GPU-2",
    ];
    assert_eq!(rows(&scene, 1), expected);
}

#[test]
fn a_holding_has_the_reported_uuid_and_outlives_its_device() {
    let mut scene = Scene::default().dynamic_mig_node("a", 1).held(&["a/gpu-0-mig-1g-0", "a/gpu-7"]);
    let status =
        |device, uuid| json!({"driver": DRIVER_NAME, "pool": "a", "device": device, "data": {"uuid": uuid}});
    scene.claims[0]["status"]["devices"] =
        json!([status("gpu-0-mig-1g-5", "MIG-other"), status("gpu-0-mig-1g-0", "MIG-made")]);
    let expected =
        ["a gpu-0-mig-1g-0 team/claim-0 exclusive MIG-made", "a gpu-7 (withdrawn) team/claim-1 exclusive -"];
    assert_eq!(rows(&scene, 1), expected);
}

#[test]
fn only_the_newest_generation_counts_and_an_incomplete_one_is_reported() {
    let mut scene = Scene::default().node("a", [gpu(0)]).node("a", [gpu(1)]).node("a", [gpu(2)]);
    scene.slices[1]["pool"]["generation"] = 2.into();
    assert_eq!(
        (rows(&scene, 0), &scene.report(&[]).0["warnings"]),
        (vec!["a gpu-1 free gpu*1".into()], &json!([]))
    );
    scene.slices[1]["pool"]["resourceSliceCount"] = 2.into();
    testkit::assert_has(scene.report(&[]).0["warnings"][0].as_str().unwrap(), "pool a is incomplete");
}

#[test]
fn a_shared_partition_shows_its_memory_and_keeps_its_slots_out_of_the_columns() {
    let existing = |start: u32| {
        let mut capacity = shareable(0)["capacity"].take();
        let none = json!({"default": "0", "validRange": {"min": "0"}});
        capacity[format!("memorySlice{start}")] = json!({"value": "1", "requestPolicy": none});
        with(with(partition(0, "1g", start), "capacity", capacity), "allowMultipleAllocations", true.into())
    };
    let share = |start: u32, memory| json!({"shareID": "a", "consumedCapacity": {"memory": memory, format!("memorySlice{start}"): "0"}});
    let scene = Scene::default().node("a", [0, 1, 2].map(existing));
    let scene =
        scene.held_with("a/gpu-0-mig-1g-0", share(0, "10Gi")).held_with("a/gpu-0-mig-1g-1", share(1, "80Gi"));
    assert_eq!(rows(&scene, 0), ["a gpu-0 partly held [+][#][.] 1g*1 1g(memory=70Gi)"]);
    assert_eq!(rows(&scene, 1)[0], "a gpu-0-mig-1g-0 team/claim-0 share memory=10Gi 10.0Gi");
}
