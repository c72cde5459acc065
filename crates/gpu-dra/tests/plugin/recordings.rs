//! Nodes that are copies of real ones.

use std::path::Path;

use gpu_sim::{Effect, Node, Phase};
use serde_json::{Value, json};
use testkit::{Host, assert_has, names_in, stdout_of};

use crate::mig::{ON_DEMAND, small, wait_for_count};
use crate::{PROGRAM, each, host_with};

const RECORDINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../sim/tests/recordings");
const MIXED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../sim/tests/recordings/mixed.xml");

fn copy_of(file: impl AsRef<Path>) -> Host {
    let host = Host::bare(PROGRAM);
    Node::replay(&host.path("root"), file.as_ref()).unwrap();
    host
}

fn bundle_of(host: &Host) -> (String, Host) {
    host.command()
        .args(["doctor", "--nvml-timeout=5", "--bundle"])
        .arg(host.path("bundle.json"))
        .output()
        .unwrap();
    (std::fs::read_to_string(host.path("bundle.json")).unwrap(), copy_of(host.path("bundle.json")))
}

fn devices(host: &Host) -> Value {
    serde_json::from_str(&stdout_of(host.command().args(["devices", "--nvml-timeout=5", "-o", "json"])))
        .unwrap()
}

#[test]
fn a_mixed_node_is_published_as_nvidia_smi_shows_it() {
    let host = copy_of(MIXED);
    let _running = host.start(&[]);
    let names = [
        "gpu-0-mig-1g20gb-15-0",
        "gpu-0-mig-1g10gb-19-2",
        "gpu-0-mig-1c3g40gb-9-4-ci0",
        "gpu-0-mig-2c3g40gb-9-4-ci1",
        "gpu-1",
        "gpu-2",
    ];
    let devices = host.wait_for_devices(&names);
    let attributes = |device: usize, names: [&str; 3]| {
        names.map(|name| devices[device]["attributes"][name]["string"].clone())
    };
    let (bus, clique) = ("resource.kubernetes.io/pciBusID", "00000000-0000-0000-0000-0000000000ab.7");
    assert_eq!(attributes(4, [bus, "addressingMode", "clique"]), ["0009:01:00.0", "ATS", clique]);
    assert_eq!(attributes(5, [bus, "brand", "architecture"]), ["0000:00:1e.0", "GeForce", "Ada Lovelace"]);
    assert_eq!(devices[5]["capacity"]["memory"]["value"], "24564Mi");
    assert_eq!(devices[5]["attributes"]["driverVersion"]["version"], "570.86.0");
}

/// `RECORDINGS` names another directory of `.xml` and `.json` files.
#[test]
fn each_recorded_node_publishes_its_gpus_and_prepares_each_device() {
    let directory = std::env::var("RECORDINGS").unwrap_or(RECORDINGS.into());
    let files = Vec::from_iter(
        names_in(&directory).into_iter().filter(|name| name.ends_with(".xml") || name.ends_with(".json")),
    );
    assert!(!files.is_empty());
    for file in files {
        let host = copy_of(Path::new(&directory).join(&file));
        let (_plugin, kubelet) = host.start(&[]);
        let usable = host.sim().state().unwrap().gpus.into_iter().filter(|gpu| !gpu.lost);
        let count = usable.map(|gpu| if gpu.mig.enabled { gpu.mig.devices().count() } else { 1 }).sum();
        for device in wait_for_count(&host, count) {
            let name = device["name"].as_str().unwrap();
            let edits = host.edits(&kubelet.prepare(&host.claim(name, &[name])).unwrap()).unwrap();
            let node = format!("/dev/nvidia{}", name.split('-').nth(1).unwrap());
            assert!(each(&edits["deviceNodes"], "path").contains(&&*node), "{file}: {name}");
            println!("{file}: {name} is a {}", device["attributes"]["productName"]["string"]);
        }
    }
}

#[test]
fn only_data_centre_and_professional_rtx_cards_may_run_a_compat_libcuda() {
    // NVML's brand numbers for Tesla, the vGPU brands, Quadro RTX, NVIDIA RTX and NVIDIA. 17 stands for a future brand.
    let allowed = [2, 7, 8, 9, 10, 11, 12, 13, 14];
    let host = host_with("l4", 1);
    for brand in 0..=17 {
        let card = Box::leak(Box::new(gpu_sim::Profile { brand, ..*gpu_sim::Profile::named("l4").unwrap() }));
        host.sim().update(|state| state.gpus[0].profile = card).unwrap();
        let spec =
            stdout_of(host.command().args(["cdi", "generate", "--volume-root"]).arg(host.path("kept")));
        assert_eq!(!spec.contains("--no-compat"), allowed.contains(&brand), "{brand}");
    }
}

#[test]
fn a_bundle_replays_as_the_same_node() {
    let host = copy_of(MIXED);
    host.sim().remap(0, true).unwrap();
    host.sim().set_fabric_phase(2, Phase::Broken).unwrap();
    host.sim().fail("nvmlDeviceGetBrand", Effect::Unknown, Some(1)).unwrap();
    host.sim().fail("nvmlDeviceGetMinorNumber", Effect::NotSupported, Some(2)).unwrap();
    assert_eq!(devices(&bundle_of(&host).1), devices(&host));

    let host = host_with("a30", 4);
    host.sim().lose(1).unwrap();
    host.sim().fail("nvmlDeviceGetName", Effect::Hang, Some(2)).unwrap();
    host.sim().fail("nvmlInit", Effect::Delay(1500), None).unwrap();
    let (_, copy) = bundle_of(&host);
    assert_eq!(devices(&copy)["gpus"], devices(&host)["gpus"]);
    let state = copy.sim().state().unwrap();
    let has = |is_it: fn(&gpu_sim::Fault) -> bool| state.faults.iter().any(is_it);
    assert!(state.gpus[1].lost && has(|fault| (fault.effect, fault.gpu) == (Effect::Hang, Some(2))));
    assert!(has(|fault| fault.call == "nvmlInit" && matches!(fault.effect, Effect::Delay(1500..))));

    host.sim().fail("nvmlInit", Effect::Unknown, None).unwrap();
    assert_eq!(bundle_of(&host).1.uuid(3), host.uuid(3));
}

#[test]
fn a_bundle_has_the_plugins_state_and_no_name_of_a_tenant() {
    let host = host_with("h100", 1);
    let (_plugin, kubelet) = host.start(&[ON_DEMAND]);
    wait_for_count(&host, 26);
    let result = testkit::result("secret-request", &small(0));
    let mut claim = host.claim_with("secret", json!({"results": [result]}));
    claim.uid = "1234".into();
    host.edit_claim(&claim, |object| object["metadata"]["uid"] = "1234".into());
    let _pod = host.run_pod(&claim);
    kubelet.prepare(&claim).unwrap();
    // The claim's containers still run, so doctor has a finding that names the claim.
    kubelet.unprepare(&claim).unwrap();

    let (bundle, _) = bundle_of(&host);
    for part in [&small(0), "libnvidia-ml.so.580.95.05", "NVRM version", "\"milliseconds\"", "\"records\""] {
        assert_has(&bundle, part);
    }
    assert!(!["secret", "default/", testkit::NODE].iter().any(|name| bundle.contains(name)), "{bundle}");
}
