//! The `gpu-sim` program. `tests/python` checks its library's ABI with NVIDIA's own client.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use driver_volume::elf::Machine;
use gpu_sim::{Node, State};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Runs a command, with the node's directory as its first argument.
fn sim(root: &Path, line: &str) -> Result<(), String> {
    let mut words = line.split(' ');
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-sim"));
    let Output { status, stderr, .. } = command.args(words.next()).arg(root).args(words).output().unwrap();
    status.success().then_some(()).ok_or(String::from_utf8(stderr).unwrap())
}

fn nvidia_smi(root: &Path) -> Result<String, String> {
    let mut command = Command::new(root.join("usr/bin/nvidia-smi"));
    let output = command
        .arg("-L")
        .env("LD_LIBRARY_PATH", root.join("usr/lib").join(Machine::NATIVE.triplet()))
        .output()
        .unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(out) } else { Err(err) }
}

fn node(flags: &str) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    sim(root.path(), &format!("create {flags}")).unwrap();
    root
}

#[test]
fn each_profile_lists_its_gpus_and_creating_it_again_keeps_them() {
    for profile in gpu_sim::PROFILES {
        let flags = format!("--profile {} --gpus 2", profile.name);
        let root = node(&flags);
        let listing = nvidia_smi(root.path()).unwrap();
        assert_eq!(listing.lines().filter(|line| line.contains(profile.product)).count(), 2, "{listing}");
        sim(root.path(), &format!("create {flags}")).unwrap();
        assert_eq!(nvidia_smi(root.path()).unwrap(), listing);
    }
}

#[test]
fn other_hardware_replaces_the_old_trees() {
    let root = node("--gpus 4");
    sim(root.path(), "create --minors 7").unwrap();
    let has = |path| root.path().join(path).exists();
    assert_eq!(
        ["dev/nvidia7", "dev/nvidia0", "sys/bus/pci/devices/0000:1b:00.0"].map(has),
        [true, false, false]
    );
}

#[test]
fn an_upgrade_is_a_mismatch_until_the_reboot_which_also_lifts_faults() {
    let root = node("--gpus 1");
    let boot_id = || fs::read_to_string(root.path().join("proc/sys/kernel/random/boot_id")).unwrap();
    let first_boot = boot_id();
    sim(root.path(), "lose --gpu 0").unwrap();
    assert!(nvidia_smi(root.path()).unwrap_err().contains("error 15"));
    sim(root.path(), "install 590.48.01").unwrap();
    assert!(nvidia_smi(root.path()).unwrap_err().contains("error 18"));

    sim(root.path(), "reboot").unwrap();
    assert!(nvidia_smi(root.path()).is_ok() && boot_id() != first_boot);
}

#[test]
fn mistakes_are_refused_and_change_nothing() {
    let root = node("--gpus 1");
    let before = Node::open(root.path()).unwrap().state().unwrap();
    for (line, cause) in [
        ("create --profile h1000", "there are a100, h100"),
        ("create --gpus 33", "at most 32"),
        ("create --minors 1,1", "must differ"),
        ("xid --gpu 1 79", "no GPU 1"),
        ("mig --gpu 0 1g.5gb", "there are 1g.10gb, "),
        ("mig --gpu 0 4g.40gb 2g.20gb@2", "2g.20gb@2 does not fit"),
        ("busy --gpu 0 --instance 3", "no GPU instance 3"),
        ("fail --call cuInit --with hang", "not an NVML function"),
        ("fail --call nvmlInit --with fire", "not-supported, unknown or hang"),
    ] {
        assert!(sim(root.path(), line).unwrap_err().contains(cause), "{line}");
    }
    assert_eq!(Node::open(root.path()).unwrap().state().unwrap(), before);

    let other = tempfile::tempdir().unwrap();
    fs::create_dir_all(other.path().join("etc/precious")).unwrap();
    assert!(sim(other.path(), "create").unwrap_err().contains("give a new directory"));
    assert!(sim(other.path(), "repair").unwrap_err().contains("not a simulated node"));
}

#[test]
fn a_host_with_a_driver_loaded_or_installed_is_refused() {
    let (host, root) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let create = || {
        sim(root.path(), &format!("create --host-driver-root /opt/own --host-root {}", host.path().display()))
    };
    create().unwrap();
    sim(&host.path().join("opt/own"), "create").unwrap();
    assert!(create().unwrap_err().contains("real NVIDIA driver (at /opt/own)"));
    sim(&host.path().join("run/nvidia/driver"), "create").unwrap();
    assert!(create().unwrap_err().contains("real NVIDIA driver (at /run/nvidia/driver)"));
    fs::create_dir_all(host.path().join("proc/driver/nvidia")).unwrap();
    assert!(create().unwrap_err().contains("real NVIDIA driver (at /proc/driver/nvidia)"));
}

const RECORDINGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings");

#[test]
fn a_bundle_of_format_1_replays() {
    let root = node(&format!("--from {RECORDINGS}/bundle.json"));
    let node = Node::open(root.path()).unwrap();
    assert_eq!(node.partitions(0).unwrap(), ["2g.12gb@0"]);
    assert_eq!(Vec::from_iter(node.state().unwrap().gpus.iter().map(|gpu| gpu.lost)), [false, true]);
}

#[test]
fn a_recording_gives_the_same_node_however_it_was_saved_or_a_refusal_with_the_cause() {
    let (xml, files) =
        (fs::read_to_string(format!("{RECORDINGS}/mixed.xml")).unwrap(), tempfile::tempdir().unwrap());
    let gpus_of = |bytes: &[u8]| {
        let (file, root) = (files.path().join("saved"), files.path().join("node"));
        fs::write(&file, bytes).unwrap();
        sim(&root, &format!("create --from {}", file.display()))
            .map(|()| Node::open(&root).unwrap().state().unwrap().gpus)
    };
    let plain = gpus_of(xml.as_bytes()).unwrap();
    let utf16 = Vec::from_iter(format!("\u{feff}\n{xml}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(
        [gpus_of(xml.replace('\n', "\r\n").as_bytes()).unwrap(), gpus_of(&utf16).unwrap()],
        [plain.clone(), plain]
    );

    for (text, cause) in [
        ("==============NVSMI LOG==============".into(), "neither the output of `nvidia-smi -q -x`"),
        (xml[..900].into(), "not whole XML"),
        (xml.replace("24564 MiB", "N/A"), "GPU 0: its fb_memory_usage/total is"),
        (xml.replace("<minor_number>2<", "<minor_number>1<"), "minors must differ"),
        (xml.replace("570.86", "../570"), "driver_version"),
        (r#"{"bundleFormat": 2}"#.into(), "use a later one"),
        (" ".repeat(17 << 20), "over the limit of 16 MiB"),
    ] {
        let refusal = gpus_of(text.as_bytes()).unwrap_err();
        assert!(refusal.contains(cause), "{refusal}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_state_that_parses_is_written_back_the_same(lines in "((gpu G [0-9x] 26 false false true true|instance 7 1g.(10|5)gb 0 false( [0-9]){0,3}|fault nvmlA (hang|x) [0-]|xid 0 [0-9]{1,3})\n){0,5}") {
        let text = format!("node i h100 b 580.95.05 - true\n{lines}");
        if let Some(state) = State::parse(&text) {
            prop_assert_eq!(State::parse(&state.to_string()), Some(state));
        }
    }
}
