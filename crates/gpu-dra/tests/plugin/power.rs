//! A claim's power limit and locked clocks.

use gpu_sim::{Effect, Power};
use serde_json::{Value, json};
use testkit::{Claim, Host, assert_has, wait_until};

use crate::sharing::{claim, share_claim_in};
use crate::{NOTHING, host_with};

const ALLOWED: &str = "--allow-power-settings";
const ADMINISTRATORS: Power = Power { watts: 500, graphics_mhz: None, memory_mhz: None };
const WANTED: Power = Power { watts: 300, graphics_mhz: Some((900, 1200)), memory_mhz: Some((1593, 1593)) };

fn config(mut fields: Value) -> Value {
    (fields["apiVersion"], fields["kind"]) = ("resource.nvidia.com/v1beta1".into(), "GpuConfig".into());
    json!({"source": "FromClaim", "opaque": {"driver": "gpu.nvidia.com", "parameters": fields}})
}

pub fn tuned_claim(host: &Host) -> Claim {
    let clocks = json!({"graphicsMHz": {"min": 900, "max": 1200}, "memoryMHz": 1593});
    claim(host, "a", "gpu-0", config(json!({"powerLimitWatts": 300, "lockedClocks": clocks})))
}

fn capped_host(profile: &str) -> Host {
    let host = host_with(profile, 1);
    host.sim().update_gpu(0, |gpu| gpu.power = ADMINISTRATORS).unwrap();
    host
}

fn power(host: &Host) -> Power {
    host.sim().state().unwrap().gpus[0].power
}

#[test]
fn the_settings_hold_for_the_claim_and_the_administrators_limit_comes_back() {
    let host = capped_host("a100");
    let ((plugin, kubelet), claim) = (host.start(&[ALLOWED]), tuned_claim(&host));
    (0..2).for_each(|_| drop(kubelet.prepare(&claim).unwrap()));
    assert_eq!(power(&host), WANTED);
    assert_has(std::fs::read_to_string(host.state("claims/uid-a.json")).unwrap(), r#""version":3"#);

    // A GPU that nothing kept open has forgotten them, and the feature is turned off meanwhile.
    drop(plugin);
    host.sim().update_gpu(0, |gpu| gpu.power = Power::default()).unwrap();
    let (_plugin, kubelet) = host.start(&[]);
    wait_until("the settings' return", || power(&host) == WANTED);
    kubelet.unprepare(&claim).unwrap();
    assert_eq!((power(&host), host.claim_files()), (ADMINISTRATORS, Vec::new()));
}

#[test]
fn they_are_restored_after_a_kill_in_the_middle_and_for_a_claim_that_is_never_unprepared() {
    let host = capped_host("a100");
    let ((plugin, kubelet), claim) = (host.start(&[ALLOWED]), tuned_claim(&host));
    host.sim().fail("nvmlDeviceSetMemoryLockedClocks", Effect::Hang, None).unwrap();
    std::thread::scope(|scope| {
        scope
            .spawn(|| kubelet.prepare_all(std::slice::from_ref(&claim), std::time::Duration::from_secs(120)));
        wait_until("the last step", || host.path("root/gpu-sim/hanging").exists());
        drop(plugin);
    });
    assert_eq!(power(&host), Power { memory_mhz: None, ..WANTED });
    wait_until("the worker's end", || {
        std::fs::File::open(host.path("root/gpu-sim/clients")).unwrap().try_lock().is_ok()
    });
    host.sim().repair().unwrap();
    host.delete_claim(&claim);
    let _running = host.start(&[ALLOWED]);
    wait_until("the release", || host.claim_files() == NOTHING);
    assert_eq!(power(&host), ADMINISTRATORS);
}

#[test]
fn a_limit_that_the_administrator_lowers_during_the_claim_is_never_raised() {
    for (lowered, with_restart) in [(250, false), (250, true), (400, true)] {
        let host = capped_host("a100");
        let ((mut plugin, mut kubelet), claim) = (host.start(&[ALLOWED]), tuned_claim(&host));
        kubelet.prepare(&claim).unwrap();
        host.sim().update_gpu(0, |gpu| gpu.power = Power { watts: lowered, ..ADMINISTRATORS }).unwrap();
        if with_restart {
            drop(plugin);
            (plugin, kubelet) = host.start(&[ALLOWED]);
            wait_until("the settings' return", || {
                power(&host) == Power { watts: lowered.min(300), ..WANTED }
            });
        }
        kubelet.unprepare(&claim).unwrap();
        assert_eq!(power(&host), Power { watts: lowered, ..ADMINISTRATORS });
        drop(plugin);
    }
}

#[test]
fn after_a_reboot_the_administrators_new_limit_counts() {
    let host = capped_host("a100");
    let claim = tuned_claim(&host);
    let (plugin, kubelet) = host.start(&[ALLOWED]);
    kubelet.prepare(&claim).unwrap();
    drop(plugin);
    host.sim().reboot().and_then(|()| host.sim().update_gpu(0, |gpu| gpu.power.watts = 250)).unwrap();
    let (_plugin, kubelet) = host.start(&[ALLOWED]);
    assert_has(kubelet.prepare(&claim).unwrap_err(), "above the administrator's limit of 250");
    kubelet.unprepare(&claim).unwrap();
    assert_eq!(power(&host), Power { watts: 250, ..Power::default() });
}

#[test]
fn each_refusal_names_its_cause_and_leaves_the_gpu_as_it_was() {
    let host = capped_host("h100");
    let (plugin, kubelet) = host.start(&[]);
    assert_has(
        kubelet.prepare(&tuned_claim(&host)).unwrap_err(),
        "set the Helm value powerSettings.enabled=true",
    );
    plugin.terminate();

    let (_plugin, kubelet) = host.start(&[ALLOWED, "--max-graphics-mhz=1500", "--consumable-shares=4"]);
    let limit = |watts: Value| json!({"powerLimitWatts": watts});
    for (fields, cause) in [
        (limit(501.into()), "powerLimitWatts is above the administrator's limit of 500"),
        (limit(199.into()), "powerLimitWatts is outside the 200 to 700 that gpu-0 allows"),
        (limit("300W".into()), "a whole number of watts"),
        (limit(300_000.into()), "a whole number of watts"),
        (json!({"lockedClocks": {"graphicsMHz": 1515}}), "above the administrator's limit of 1500"),
        (json!({"lockedClocks": {"graphicsMHz": {"min": 100, "max": 900}}}), "outside the 345 to 1980"),
        (json!({"lockedClocks": {"graphicsMHz": {"min": 900, "max": 600}}}), "swap them"),
        (json!({"lockedClocks": {"graphicsMhz": 900}}), "graphicsMHz"),
        (
            json!({"powerLimitWatts": 300, "lockedClocks": {"memoryMHz": 1593}}),
            "it has no lock for its memory clock",
        ),
    ] {
        let claim = claim(&host, "b", "gpu-0", config(fields));
        assert_has(kubelet.prepare(&claim).unwrap_err(), cause);
        kubelet.unprepare(&claim).unwrap();
        assert_eq!(power(&host), ADMINISTRATORS, "{cause}");
    }
    let share = |count: &str| {
        share_claim_in(&host, "team", count, "gpu-0", json!({"shares": count}), &[config(limit(300.into()))])
    };
    assert_has(kubelet.prepare(&share("3")).unwrap_err(), "the claim has only a share of it");
    kubelet.prepare(&share("4")).unwrap();
    assert_eq!(power(&host).watts, 300);
}
