use std::collections::BTreeMap;

use gpu_sim::model::mig::Mig;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner, contextualize_config};
use serde_json::{Value, json};
use testkit::Host;

use super::{ON_DEMAND, names, small, wait_for_count};
use crate::host_with;

fn amounts(counters: &Value) -> BTreeMap<String, u64> {
    let amount = |text: &str| match text.split_at(text.len() - if text.ends_with('i') { 2 } else { 0 }) {
        (gibibytes, "Gi") => gibibytes.parse::<u64>().unwrap() << 10,
        (number, _) => number.parse().unwrap(),
    };
    counters
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, c)| (name.clone(), amount(c["value"].as_str().unwrap())))
        .collect()
}

/// Like the scheduler, takes a device if every counter that it consumes has enough left.
fn take(left: &mut BTreeMap<String, u64>, device: &Value) -> bool {
    let needs = amounts(&device["consumesCounters"][0]["counters"]);
    let fits = needs.iter().all(|(name, amount)| left[name] >= *amount);
    needs.iter().filter(|_| fits).for_each(|(name, amount)| *left.get_mut(name).unwrap() -= amount);
    fits
}

/// The devices of the node's one GPU, and its counters.
fn published(host: &Host) -> (Vec<Value>, BTreeMap<String, u64>) {
    let slice = testkit::wait_for("a slice", || host.api.slices().pop(), Option::is_some).unwrap();
    (
        slice["spec"]["devices"].as_array().unwrap().clone(),
        amounts(&slice["spec"]["sharedCounters"][0]["counters"]),
    )
}

/// The simulator's card is the oracle. It shares no code with the counters.
#[test]
fn the_counters_allow_exactly_the_sets_that_fit_on_the_card() {
    for (profile, others) in [
        ("a100", ""),
        ("a100", "1g.5gb+me@1 2g.10gb@4:1"),
        ("h100", ""),
        ("h100", "3g.40gb@0"),
        ("gb200", ""),
        ("a30", ""),
    ] {
        let host = host_with(profile, 1);
        host.sim().partition(0, others).unwrap();
        let _running = host.start(&[ON_DEMAND]);
        let ((devices, counters), state) = (published(&host), host.sim().state().unwrap());
        let devices: Vec<_> =
            devices.into_iter().filter(|device| device.get("consumesCounters").is_some()).collect();

        // The whole GPU takes the card as its largest profile does.
        let fits = |card: &mut Mig, device: &Value| match device["attributes"]["profile"]["string"].as_str() {
            Some(name) => {
                let start = device["name"].as_str().unwrap().rsplit('-').next().unwrap().parse().unwrap();
                card.create(state.gpus[0].profile, state.gpus[0].profile.shape(name).unwrap(), start).is_ok()
            }
            None => {
                card.create(state.gpus[0].profile, state.gpus[0].profile.shapes.last().unwrap(), 0).is_ok()
            }
        };
        let mut runner = TestRunner::new(contextualize_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            cases: 500,
            ..Config::default()
        }));
        let orders = Just((0..devices.len()).collect::<Vec<_>>()).prop_shuffle();
        let outcome = runner.run(&orders, |order| {
            let (mut left, mut card) = (counters.clone(), state.gpus[0].mig.clone());
            for device in order.into_iter().map(|at| &devices[at]) {
                prop_assert_eq!(take(&mut left, device), fits(&mut card, device), "{}", device["name"]);
            }
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{profile} with {others:?}: {failure}"));
    }
}

#[test]
fn taking_the_first_that_fits_keeps_room_for_large_partitions() {
    let host = host_with("h100", 1);
    let _running = host.start(&[ON_DEMAND]);
    let (devices, counters) = published(&host);
    assert_eq!(names(&devices)[1..4], [small(6), small(4), small(5)]);
    for requests in [
        &["1g.10gb", "1g.10gb", "1g.10gb", "4g.40gb"][..],
        &["1g.10gb", "2g.20gb", "4g.40gb"],
        &["2g.20gb", "1g.20gb", "4g.40gb"],
        &["3g.40gb", "4g.40gb"],
        &["3g.40gb", "1g.10gb", "1g.10gb", "2g.20gb"],
    ] {
        let mut left = counters.clone();
        for profile in requests {
            let mut matching =
                devices.iter().filter(|device| device["attributes"]["profile"]["string"] == *profile);
            assert!(matching.any(|device| take(&mut left, device)), "no room for {profile} in {requests:?}");
        }
    }
}

#[test]
fn the_counters_have_the_go_drivers_names_and_the_layout_follows_the_servers_version() {
    let host = host_with("h100", 9);
    let _running = host.start(&[ON_DEMAND]);
    let devices = wait_for_count(&host, 9 * 26);
    let sizes = || -> Vec<_> {
        let count = |list: &Value| list.as_array().map_or(0, Vec::len);
        host.api
            .slices()
            .iter()
            .map(|s| (count(&s["spec"]["sharedCounters"]), count(&s["spec"]["devices"])))
            .collect()
    };
    assert_eq!(sizes(), [(1, 26); 9]);
    let one = |amount: &str| json!({"value": amount});
    let counters = json!({"memory": one("9984Mi"), "memory-slice-6": one("1")});
    assert_eq!(
        devices[1]["consumesCounters"],
        json!([{"counterSet": "gpu-0-counter-set", "counters": counters}])
    );
    assert!(
        devices[1]["attributes"].get("uuid").is_none() && devices[0]["capacity"]["memory"] == one("81152Mi")
    );

    host.api.upgrade_to(35, 0);
    host.api.wipe_slices();
    let expected = [vec![(8, 0), (1, 0)], vec![(0, 26); 9]].concat();
    testkit::wait_for("the layout of 1.35", sizes, |sizes| *sizes == expected);
    assert_eq!(wait_for_count(&host, 9 * 26), devices);
}

#[test]
fn a_server_that_drops_counters_never_gets_overlapping_devices() {
    let host = host_with("h100", 2);
    host.sim().partition(1, "3g.40gb@0").unwrap();
    host.api.admit_with(|slice| drop(slice.pointer_mut("/spec/sharedCounters").map(Value::take)));
    let (plugin, _) = host.start(&[ON_DEMAND]);
    host.wait_for_devices(&["gpu-0", "gpu-1-mig-3g40gb-9-0"]);
    plugin.wait_for_log("the API server drops their counters");
    host.wait_for_event("the API server drops their counters");
    std::thread::sleep(std::time::Duration::from_secs(2));
    assert_eq!(host.api.writes(), 3, "one dry run, the one slice that it led to, and the Event");
}

#[test]
fn only_the_listed_profiles_are_offered_but_a_held_partition_stays_until_its_claim_ends() {
    let host = host_with("h100", 1);
    let ((plugin, kubelet), claim) = (host.start(&[ON_DEMAND]), host.claim("old", &[&small(6)]));
    kubelet.prepare(&claim).unwrap();
    drop(plugin);

    let (plugin, kubelet) = host.start(&[ON_DEMAND, "--mig-profiles= 3G.40GB, 1g.5gb,"]);
    let larger = ["gpu-0-mig-3g40gb-9-4", "gpu-0-mig-3g40gb-9-0"];
    host.wait_for_devices(&["gpu-0", &small(6), larger[0], larger[1]]);
    kubelet.unprepare(&claim).unwrap();
    host.wait_for_devices(&["gpu-0", larger[0], larger[1]]);
    drop(plugin);

    let _running = host.start(&[ON_DEMAND, "--mig-profiles=1g.5gb"]);
    host.wait_for_devices(&["gpu-0"]);
    host.wait_for_event("gpu-0 has none of the MIG profiles to offer on demand; add one of 1g.10gb");
}
