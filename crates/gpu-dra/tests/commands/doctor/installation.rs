//! Damage to the plugin's files, and a kubelet or runtime that reads another directory.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use testkit::{names_in, write};

use super::{Report, configure_containerd, node, run_on, served_node};
use crate::driver_files;

const RESTART: &str = "delete the plugin's pod";

#[test]
fn a_plugin_that_has_stopped() {
    let report = Report::of(&served_node());
    assert_eq!(report.checks("failed"), ["registration"]);
    report.fails("registration", "no plugin listens", "kubectl logs");
}

#[test]
fn a_plugin_that_the_kubelet_has_not_registered() {
    let host = node();
    let _plugin = host.spawn(&[]);
    run_on(&host, 1, &["kubelet", "--root-dir=/var/lib/k0s/kubelet"]);
    let report = Report::of(&host);
    report.fails("kubelet", "does not look in", "kubeletRootDirectoryPath=/var/lib/k0s/kubelet");
    report.fails("registration", "has published no slice", "kubeletRootDirectoryPath");
}

#[test]
fn a_damaged_or_missing_volume() {
    let host = served_node();
    let volume = host.state("volumes").join(names_in(host.state("volumes")).pop().unwrap());
    fs::remove_file(volume.join("bin/nvidia-smi")).unwrap();
    Report::of(&host).fails("volume", "lacks a file", RESTART);
    fs::remove_dir_all(volume).unwrap();
    let report = Report::of(&host);
    report.fails("volume", "is missing", RESTART);
    report.fails("specs", "which does not exist", RESTART);
}

#[test]
fn a_hook_that_is_cut_short_not_executable_or_missing() {
    let host = served_node();
    let hook = host.state("gpu-dra-setup-hook");
    File::options().write(true).open(&hook).unwrap().set_len(4096).unwrap();
    Report::of(&host).fails("hook", "is damaged", RESTART);
    fs::set_permissions(&hook, Permissions::from_mode(0o644)).unwrap();
    Report::of(&host).fails("hook", "is not executable", "chmod 755");
    fs::remove_file(hook).unwrap();
    Report::of(&host).fails("hook", "No such file", RESTART);
}

#[test]
fn a_disk_too_small_for_the_volume() {
    let host = node();
    let disk = rustix::fs::statvfs(host.path("")).unwrap();
    let library = File::options().write(true).open(&driver_files(&host, "libcuda.so.1")[0]).unwrap();
    library.set_len((disk.f_blocks + 1) * disk.f_frsize).unwrap();
    Report::of(&host).fails("disk", "MiB free", "--volume-root");
}

#[test]
fn cdi_off_in_containerd() {
    let host = node();
    configure_containerd(&host, "");
    Report::of(&host).fails("runtime", "CDI is off in containerd", "/containerd.toml");
}

#[test]
fn a_runtime_that_reads_another_directory() {
    let host = served_node();
    write(host.path("containerd.toml"), "enable_cdi = true");
    Report::of(&host).fails("runtime", "reads specs from /var/run/cdi and /etc/cdi", "cdiDirectoryPath");
}

#[test]
fn processes_that_it_does_not_know_leave_their_checks_open() {
    let host = node();
    [1, 2].into_iter().for_each(|id| run_on(&host, id, &["other"]));
    let report = Report::of(&host);
    for check in ["runtime", "kubelet", "legacy-runtime"] {
        report.says(check, "unchecked", "process");
    }
}

#[test]
fn specs_that_are_stale_damaged_or_missing() {
    let host = served_node();
    let base = host.path("cdi/k8s.gpu.nvidia.com-device_base.json");
    let text = fs::read_to_string(&base).unwrap();
    for (content, cause) in [
        (text.replace("\"major\":509", "\"major\":499"), "the major 499, but the kernel's is 509"),
        (text.replace(&host.uuid(1), "GPU-other"), "lacks gpu-1"),
        ("{".into(), "invalid CDI spec"),
    ] {
        write(&base, content);
        Report::of(&host).fails("specs", cause, RESTART);
    }
    fs::remove_dir_all(host.path("cdi")).unwrap();
    let report = Report::of(&host);
    report.fails("specs", "has no base spec", RESTART);
    report.fails("specs", "default/a (UID uid-a) is prepared, but has no spec", RESTART);
}

#[test]
fn a_pending_release_and_a_damaged_record() {
    let host = served_node();
    write(host.state("ended/uid-a"), "");
    Report::of(&host).fails("records", "the release of claim default/a", "UndoPending");
    write(host.state("claims/uid-a.json"), "{");
    Report::of(&host).fails("records", "uid-a.json: it is damaged", RESTART);
}
