use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::net::UnixListener;

use nvidia::Kernel;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::device_id::DeviceId;
use super::*;
use crate::host::sockets::KUBELET_SOCKET;

const UUID: &str = "GPU-5b1e0000-0000-0000-0000-000000000001";
const POD: &str = "00000000-0000-0000-0000-000000000007";

struct Kubelet(tempfile::TempDir);

impl Kubelet {
    fn with(data: Value) -> Self {
        let root = tempfile::tempdir_in("/tmp").unwrap();
        let checkpoint = json!({"Data": data, "Checksum": 1}).to_string();
        testkit::write(root.path().join("device-plugins/kubelet_internal_checkpoint"), checkpoint);
        std::fs::create_dir(root.path().join("proc")).unwrap();
        Self(root)
    }

    fn listen(&self, name: &str) -> UnixListener {
        UnixListener::bind(self.0.path().join("device-plugins").join(name)).unwrap()
    }

    fn find(&self) -> DevicePlugins {
        let proc = self.0.path().join("proc");
        DevicePlugins::find(&self.0.path().join("device-plugins"), &proc, &Kernel::new(&proc, &proc)).unwrap()
    }
}

fn only(user: &str, id: DeviceId) -> BTreeMap<String, BTreeSet<DeviceId>> {
    [(user.into(), [id].into())].into()
}

#[test]
fn registered_gpus_are_advertised_only_while_a_plugin_listens() {
    let kubelet = Kubelet::with(json!({"RegisteredDevices": {"nvidia.com/gpu": [UUID]}}));
    let _own = kubelet.listen(KUBELET_SOCKET);
    testkit::write(kubelet.0.path().join("device-plugins/nvidia.sock"), "no socket");
    assert_eq!(kubelet.find().live().count(), 0);

    // Any live socket may be the GPU plugin's, but a socket with NVIDIA's name takes precedence.
    let _other = kubelet.listen("other.sock");
    assert_eq!(kubelet.find().advertised, only("other.sock", DeviceId::Uuid(UUID.into())));
    let _named = kubelet.listen("nvidia-gpu.sock");
    assert_eq!(kubelet.find().advertised, only("nvidia-gpu.sock", DeviceId::Uuid(UUID.into())));
}

#[test]
fn a_socket_that_was_left_behind_is_no_plugin() {
    let kubelet = Kubelet::with(json!({"RegisteredDevices": {"nvidia.com/gpu": [UUID]}}));
    drop(kubelet.listen("nvidia-gpu.sock"));
    // Another test's child may have the listener open until it executes its program.
    testkit::wait_until("no plugin", || kubelet.find().advertised.is_empty());
}

#[test]
fn a_live_plugin_whose_devices_cannot_be_told_has_them_all() {
    for data in [json!("damaged"), json!({"RegisteredDevices": {"nvidia.com/gpu": null}})] {
        let kubelet = Kubelet::with(data);
        let _plugin = kubelet.listen("nvidiaGPU-1700000000.sock");
        assert_eq!(kubelet.find().advertised, only("nvidiaGPU-1700000000.sock", DeviceId::Unknown));
    }
}

#[test]
fn nvidia_s_network_cards_are_no_gpus() {
    let kubelet = Kubelet::with(json!({"RegisteredDevices": {"nvidia.com/hostdev": ["0000:03:00.2"]}}));
    let _plugin = kubelet.listen("hostdev.sock");
    assert_eq!(kubelet.find(), DevicePlugins::default());
}

#[test]
fn a_pod_holds_its_gpu_only_while_it_has_a_process() {
    let entry = json!({"PodUID": POD, "ResourceName": "nvidia.com/gpu", "DeviceIDs": {"-1": ["nvidia3"]}});
    let kubelet = Kubelet::with(json!({"PodDeviceEntries": [entry], "RegisteredDevices": null}));
    assert_eq!(kubelet.find(), DevicePlugins::default());
    testkit::write(kubelet.0.path().join("proc/7/cgroup"), format!("0::/kubepods/pod{POD}/main\n"));
    assert_eq!(kubelet.find().held, only(POD, DeviceId::Minor(3)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_spelling_names_its_gpu_with_or_without_a_replica(n in 0..8u32, replica in "(::[0-9]{1,3})?") {
        let addresses: Vec<_> = (0..8).map(|bus| format!("0000:0{bus}:00.0").parse().unwrap()).collect();
        let (uuid, address) = (DeviceId::Uuid(UUID.into()), DeviceId::Address(addresses[n as usize]));
        for (id, expected) in [
            (UUID.into(), &uuid),
            (format!("{UUID}-{n}"), &uuid),
            (format!("MIG-{UUID}/{n}/0"), &uuid),
            (format!("{n}"), &address),
            (format!("{n}:1"), &address),
            (format!("nvidia{n}"), &DeviceId::Minor(n)),
            (format!("nvidia{n}/gi2"), &DeviceId::Minor(n)),
            (format!("{}", n + 8), &DeviceId::Unknown),
        ] {
            prop_assert_eq!(&DeviceId::parse(&(id + &replica), &addresses), expected);
        }
    }

    #[test]
    fn what_is_too_short_for_a_uuid_could_be_any_gpu(id in "(GPU-|MIG-|nvidia|x)[a-zé:/-]{0,17}") {
        prop_assert_eq!(DeviceId::parse(&id, &[]), DeviceId::Unknown);
    }
}
