use super::*;

fn request(class: &str, count: i64) -> Value {
    json!({"deviceClassName": class, "count": count})
}

fn selecting(request: Value, test: &str) -> Value {
    with(
        request,
        "selectors",
        json!([{"cel": {"expression": format!("device.attributes['{DRIVER_NAME}'].{test}")}}]),
    )
}

fn profile(name: &str, count: i64) -> Value {
    selecting(request("mig", count), &format!("profile == '{name}'"))
}

/// The requests are named `r0`, `r1` and so on.
fn claim(requests: impl IntoIterator<Item = Value>) -> Value {
    let named = requests
        .into_iter()
        .enumerate()
        .map(|(at, exactly)| json!({"name": format!("r{at}"), "exactly": exactly}));
    json!({"requests": Vec::from_iter(named)})
}

fn constrained(claim: Value, kind: &str, attribute: &str) -> Value {
    with(claim, "constraints", json!([{kind: format!("{DRIVER_NAME}/{attribute}")}]))
}

impl Scene {
    #[track_caller]
    fn assert_reason(&self, claim: Value, reason: &str, detail: &str) {
        let pending = &self.report(&[claim]).0["pending"][0];
        assert_eq!(pending["reason"], reason, "{pending}");
        testkit::assert_has(pending["detail"].as_str().unwrap(), detail);
    }
}

#[test]
fn what_could_never_fit_is_no_match() {
    let scene = Scene::default().node("a", (0..4).map(gpu)).node("b", (0..4).map(gpu)).held(&["a/gpu-0"]);
    scene.assert_reason(claim([request("gpus", 1)]), "missingClass", "no device class gpus");
    scene.assert_reason(
        claim([request("gpu", 1), request("mig", 1)]),
        "noMatch",
        "no device matches request r1",
    );
    for count in [5, -1, i64::MAX] {
        scene.assert_reason(
            claim([request("gpu", count)]),
            "noMatch",
            "matches 8 devices, but no node has enough",
        );
    }
    scene.assert_reason(
        claim([request("gpu", 3), request("gpu", 2)]),
        "noMatch",
        "all of its requests together",
    );
    let linked = constrained(claim([request("gpu", 3)]), "matchAttribute", "nvlinkGroup");
    scene.assert_reason(linked, "noMatch", "constraints on gpu.nvidia.com/nvlinkGroup");
    let large = with(request("gpu", 1), "capacity", json!({"requests": {"memory": "81Gi"}}));
    scene.assert_reason(claim([large]), "noMatch", "no device matches");
}

#[test]
fn held_devices_are_taken_except_for_admin_access() {
    let scene = Scene::default().node("a", (0..2).map(gpu)).held(&["a/gpu-0"]);
    let all = json!({"deviceClassName": "gpu", "allocationMode": "All"});
    scene.assert_reason(claim([request("gpu", 1)]), "fits", "free on a");
    scene.assert_reason(claim([request("gpu", 2)]), "allTaken", "request r0");
    scene.assert_reason(claim([all.clone()]), "allTaken", "request r0");
    scene.assert_reason(claim([with(all, "adminAccess", true.into())]), "fits", "free on a");
}

#[test]
fn a_taint_is_the_reason_unless_it_is_tolerated() {
    let devices = [
        tainted(gpu(0), "gpu.nvidia.com/xid", "NoSchedule"),
        gpu(1),
        tainted(gpu(2), "example.com/repairs", "NoExecute"),
    ];
    let scene = Scene::default().node("a", devices).held(&["a/gpu-1"]);
    let tolerating =
        |count, toleration| claim([with(request("gpu", count), "tolerations", json!([toleration]))]);
    scene.assert_reason(
        claim([request("gpu", 1)]),
        "unhealthy",
        "a/gpu-0 would do, but has the taint gpu.nvidia.com/xid=79",
    );
    scene.assert_reason(
        tolerating(1, json!({"key": "gpu.nvidia.com/xid", "value": "48"})),
        "unhealthy",
        "gpu-0",
    );
    scene.assert_reason(
        tolerating(2, json!({"key": "gpu.nvidia.com/xid", "value": "79"})),
        "tainted",
        "gpu-2",
    );
    scene.assert_reason(tolerating(2, json!({"operator": "Exists"})), "fits", "");
    scene.held(&["a/gpu-0"]).assert_reason(claim([request("gpu", 2)]), "unhealthy", "gpu-0");
}

#[test]
fn enough_in_the_wrong_places_is_fragmented() {
    let cut = || Scene::default().dynamic_mig_node("a", 1);
    cut().held(&["a/gpu-0-mig-1g-0", "a/gpu-0-mig-1g-1"]).assert_reason(
        claim([profile("3g", 1)]),
        "fits",
        "",
    );
    let scattered = cut().held(&["a/gpu-0-mig-1g-0", "a/gpu-0-mig-1g-4"]);
    scattered.assert_reason(claim([profile("3g", 1)]), "fragmented", "enough free slots");
    scattered.assert_reason(claim([request("gpu", 1)]), "allTaken", "");
    scattered.held(&["a/gpu-0-mig-1g-1", "a/gpu-0-mig-1g-2", "a/gpu-0-mig-1g-3"]).assert_reason(
        claim([profile("3g", 1)]),
        "allTaken",
        "",
    );

    let pair = || claim([request("gpu", 2)]);
    let split = Scene::default().node("a", (0..4).map(gpu)).held(&["a/gpu-0", "a/gpu-3"]);
    split.assert_reason(constrained(pair(), "matchAttribute", "nvlinkGroup"), "fragmented", "constraints");
    split.assert_reason(constrained(pair(), "distinctAttribute", "nvlinkGroup"), "fits", "");
    let apart =
        Scene::default().node("a", (0..2).map(gpu)).node("b", (0..2).map(gpu)).held(&["a/gpu-0", "b/gpu-1"]);
    apart.assert_reason(pair(), "fragmented", "not on one node");
}

#[test]
fn a_claims_own_partitions_must_not_overlap() {
    let scene = Scene::default().dynamic_mig_node("a", 8);
    let on_one_gpu =
        |requests: &[Value]| constrained(claim(requests.to_vec()), "matchAttribute", "parentUUID");
    scene.assert_reason(on_one_gpu(&[profile("1g", 4), profile("3g", 1)]), "fits", "");
    scene.assert_reason(on_one_gpu(&[profile("1g", 5), profile("3g", 1)]), "noMatch", "parentUUID");
    scene.assert_reason(on_one_gpu(&[profile("1g", 8)]), "noMatch", "parentUUID");
}

#[test]
fn shares_are_rounded_up_and_counted() {
    let scene = Scene::default().node("a", [shareable(0)]).held_with("a/gpu-0", share("70Gi"));
    let memory = |amount| with(request("gpu", 1), "capacity", json!({"requests": {"memory": amount}}));
    scene.assert_reason(claim([memory("5Gi"), memory("5Gi")]), "fits", "");
    scene.assert_reason(claim([memory("5.5Gi"), memory("4.5Gi")]), "allTaken", "its requests");
    scene.assert_reason(claim([request("gpu", 1)]), "allTaken", "request r0");
}

#[test]
fn any_alternative_will_do() {
    let alternatives =
        [with(profile("3g", 1), "name", "cut".into()), with(request("gpu", 1), "name", "whole".into())];
    let claim = json!({"requests": [{"name": "any", "firstAvailable": alternatives}]});
    let scene = Scene::default().node("a", [gpu(0)]);
    scene.assert_reason(claim.clone(), "fits", "");
    scene.held(&["a/gpu-0"]).assert_reason(claim, "allTaken", "request any,");
}

#[test]
fn other_drivers_matter_only_beside_this_one() {
    let mut scene = Scene::default().node("a", [gpu(0)]);
    let both = || claim([request("gpu", 1), request("nic", 1)]);
    assert_eq!(scene.report(&[claim([request("nic", 1)])]).0["pending"], json!([]));
    scene.assert_reason(both(), "noMatch", "request r1");

    scene = scene.node("fabric", [json!({"name": "nic-0", "attributes": {"type": {"string": "nic"}}})]);
    (scene.slices[1]["driver"], scene.slices[1]["nodeName"]) = ("example.com".into(), Value::Null);
    scene.assert_reason(both(), "fits", "on a");
}

#[test]
fn what_cannot_be_worked_out_is_not_guessed() {
    let scene = Scene::default().dynamic_mig_node("a", 8);
    let testing = |test| claim([selecting(request("gpu", 1), test)]);
    scene.assert_reason(
        testing("uuid.reverse() == ''"),
        "cannotTell",
        "fails on a/gpu-0: this use of reverse",
    );
    scene.assert_reason(testing("profile == '1g'"), "cannotTell", "no attribute gpu.nvidia.com/profile");
    scene.assert_reason(claim([profile("1g", 17), profile("3g", 15)]), "cannotTell", "too many combinations");
}
