//! After any series of changes, the kernel's verdicts and records are those of a plain model.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use device_cgroup::{Device, Guard, Kind, Mode, Policy, Rules};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use proptest::test_runner::{RngSeed, TestRunner, contextualize_config};

use super::fixture::{MAJOR, Tree};

const CGROUPS: [&str; 6] = ["a", "a/x", "a/x/step", "a/y", "b", "b/x"];
const DEVICES: [Device; 5] = [
    Device::character(MAJOR, 0),
    Device::character(MAJOR, 1),
    Device::character(MAJOR, 0xf_ffff),
    Device::character(MAJOR + 1, 0),
    Device { kind: Kind::Block, major: MAJOR, minor: 0 },
];

#[derive(Clone, Debug)]
enum Change {
    Install(Policy),
    Grant(&'static str, Vec<Device>),
    Revoke(&'static str, Vec<Device>),
    SetExempt(&'static str, bool),
    Prune,
}

struct Model {
    policy: Policy,
    levels: BTreeMap<&'static str, BTreeSet<Device>>,
    exempt: BTreeSet<&'static str>,
}

impl Model {
    fn is_violation(&self, cgroup: &str, device: Device) -> bool {
        let is_guarded = self.policy.guards.iter().any(|guard| match guard {
            Guard::Device(guarded) => *guarded == device,
            Guard::Major { kind, major, except } => {
                (*kind, *major) == (device.kind, device.major) && !except.contains(&device.minor)
            }
        });
        let way_down = || CGROUPS.into_iter().filter(|above| cgroup.starts_with(above));
        let is_exempt = way_down().any(|above| self.exempt.contains(above));
        let binding = way_down().take_while(|above| !self.exempt.contains(above));
        let levels: Vec<_> = binding.filter_map(|above| self.levels.get(above)).collect();
        let is_granted =
            (is_exempt || !levels.is_empty()) && levels.iter().all(|level| level.contains(&device));
        is_guarded && !is_granted
    }
}

fn apply(change: Change, model: &mut Model, tree: &Tree, rules: &Rules) {
    match change {
        Change::Install(policy) => {
            Rules::install(&tree.root, &policy).unwrap();
            model.policy = policy;
        }
        Change::Grant(cgroup, devices) => {
            rules.grant(&tree.cgroup(cgroup), &devices).unwrap();
            model.levels.entry(cgroup).or_default().extend(devices);
        }
        Change::Revoke(cgroup, devices) => {
            rules.revoke(&tree.cgroup(cgroup), &devices).unwrap();
            model.levels.entry(cgroup).and_modify(|level| level.retain(|device| !devices.contains(device)));
        }
        Change::SetExempt(cgroup, exempt) => {
            rules.set_exempt(&tree.cgroup(cgroup), exempt).unwrap();
            model.exempt.remove(cgroup);
            model.exempt.extend(exempt.then_some(cgroup));
        }
        Change::Prune => assert!(rules.prune().unwrap().is_empty()),
    }
}

fn any_policy() -> impl Strategy<Value = Policy> {
    let guard = prop_oneof![
        select(&DEVICES[..]).prop_map(Guard::Device),
        (select(&DEVICES[..]), subsequence(vec![0, 1, 0xf_ffff], 0..=2))
            .prop_map(|(Device { kind, major, .. }, except)| Guard::Major { kind, major, except }),
    ];
    (select(&[Mode::Enforce, Mode::Enforce, Mode::Audit][..]), prop::collection::vec(guard, 0..6))
        .prop_map(|(mode, guards)| Policy { mode, guards })
}

fn any_change() -> impl Strategy<Value = Change> {
    let devices = || (select(&CGROUPS[..]), subsequence(&DEVICES[..], 0..=DEVICES.len()));
    prop_oneof![
        1 => any_policy().prop_map(Change::Install),
        6 => devices().prop_map(|(cgroup, devices)| Change::Grant(cgroup, devices)),
        2 => devices().prop_map(|(cgroup, devices)| Change::Revoke(cgroup, devices)),
        3 => (select(&CGROUPS[..]), any::<bool>()).prop_map(|(cgroup, exempt)| Change::SetExempt(cgroup, exempt)),
        1 => Just(Change::Prune),
    ]
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_kernel_agrees_with_the_model() {
    let tree = Tree::new();
    let probes = RefCell::new(CGROUPS.map(|cgroup| (cgroup, tree.probe(&tree.cgroup(cgroup)))));
    let check = |(policy, changes): (Policy, Vec<Change>)| {
        Rules::remove(&tree.root).unwrap();
        let rules = Rules::install(&tree.root, &policy).unwrap();
        let mut model = Model { policy, levels: BTreeMap::new(), exempt: BTreeSet::new() };
        for change in changes {
            apply(change, &mut model, &tree, &rules);
            let (denies, mut expected) = (model.policy.mode == Mode::Enforce, BTreeSet::new());
            for (cgroup, probe) in probes.borrow_mut().iter_mut() {
                let id = tree.cgroup(cgroup).id().unwrap();
                for device in DEVICES {
                    let is_violation = model.is_violation(cgroup, device);
                    prop_assert_eq!(
                        probe.may_open(device),
                        !(is_violation && denies),
                        "{} in {}",
                        device,
                        cgroup
                    );
                    expected.extend(is_violation.then_some((id, device, denies)));
                }
            }
            let recorded = rules.drain_violations().unwrap().into_iter();
            prop_assert_eq!(
                BTreeSet::from_iter(recorded.map(|it| (it.cgroup, it.device, it.denied))),
                expected
            );
        }
        Ok(())
    };
    let config = ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    TestRunner::new(contextualize_config(config))
        .run(&(any_policy(), prop::collection::vec(any_change(), 1..16)), check)
        .unwrap();
}
