//! Images and pod settings of many kinds, with the real 550 driver.

use std::fs;
use std::process::Command;

use e2e::{Container, copy};
use serde_json::json;
use testkit::{assert_has, complaint_of, link, names_in, stdout_of, write};

use crate::{assert_nvidia_smi_finds_nvml, container_of, real_volume};

#[test]
#[ignore = "needs root: run hack/test"]
fn a_full_distribution_links_lcuda_also_after_it_reruns_ldconfig() {
    // This machine's own root is an image with a compiler and a large cache.
    let mut container = Container::over("/".as_ref(), &real_volume(550));
    let link_and_load = "echo 'int cuInit(int); int main() { return cuInit(0) != 100; }' | cc -x c - -o /probe -lcuda
                         /probe; ldd /probe | grep -o '/.*libcuda.so.1'; ldconfig -p | grep -m1 -o '/.*libcuda.so.1'";
    let found = container.sh(&format!("export TMPDIR=/; {link_and_load}; ldconfig; {link_and_load}"));
    assert_eq!(Vec::from_iter(found.lines()), ["/usr/local/nvidia/lib64/libcuda.so.1"; 4]);

    let own_entries = |listing: &str| {
        Vec::from_iter(
            listing
                .lines()
                .filter(|l| l.contains(" => ") && !l.contains("/usr/local/nvidia/"))
                .map(String::from),
        )
    };
    assert_eq!(
        own_entries(&container.sh("ldconfig -p")),
        own_entries(&stdout_of(Command::new("/sbin/ldconfig").arg("-p")))
    );
}

#[test]
#[ignore = "needs root: run hack/test"]
fn old_and_new_loaders_accept_the_cache_whatever_format_it_had() {
    for image in ["glibc-2.17", "base", "glibc-2.41"] {
        // In the old format, the ldconfig of 2.17 writes a file that its own loader can't read.
        for format in
            ["old", "compat", "new"].into_iter().filter(|format| (image, *format) != ("glibc-2.17", "old"))
        {
            let mut container = container_of(image);
            // Only the cache leads the loader to this copy of libm, which nvidia-smi needs.
            let rootfs = container.rootfs();
            let hide_libm = r#"mkdir "$0/hidden"; find "$0/" -name 'libm[.-]*' -not -path '*/hidden/*' -exec mv -t "$0/hidden" {} +
                               chroot "$0" /sbin/ldconfig -c "$1" /hidden"#;
            stdout_of(Command::new("sh").args(["-ec", hide_libm]).arg(&rootfs).arg(format));

            assert_nvidia_smi_finds_nvml(&mut container);
            let listing = stdout_of(&mut container.command(&["/sbin/ldconfig", "-p"]));
            for path in [
                "/hidden/libm.so.6",
                "/usr/local/nvidia/lib64/libcuda.so.1",
                "/usr/local/nvidia/lib/libcuda.so.1",
            ] {
                assert_has(&listing, path);
            }
        }
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_loader_still_picks_the_images_hwcaps_library() {
    let mut container = container_of("base");
    let pick = "mkdir -p /opt/glibc-hwcaps/x86-64-v2; mv /usr/lib/*/libanl.so.1 /opt; cp /opt/libanl.so.1 /opt/glibc-hwcaps/*/
                ldconfig /opt; dlopen libanl.so.1";
    let hooks = container.config["hooks"].take();
    let without_the_hook = container.sh(pick);
    container.config["hooks"] = hooks;
    assert_eq!(container.sh("dlopen libanl.so.1"), without_the_hook);
    assert_has(without_the_hook, "glibc-hwcaps");
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_distroless_image_works_read_only_as_another_user_with_the_hook_run_twice() {
    let mut container = container_of("base");
    for directory in ["etc", "usr/bin", "usr/sbin"] {
        fs::remove_dir_all(container.rootfs().join(directory)).unwrap();
    }
    container.config["root"]["readonly"] = true.into();
    container.config["process"]["user"] = json!({"uid": 65532, "gid": 65532, "umask": 0o077});
    container.config["process"]["capabilities"] = json!({});
    container.push("/hooks/createRuntime", container.config["hooks"]["createRuntime"][0].clone());
    assert_nvidia_smi_finds_nvml(&mut container);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_musl_image_starts_and_its_own_libraries_still_load() {
    let mut container = container_of("musl");
    write(
        container.rootfs().join("main.c"),
        "int own(void); void _exit(int); void _start(void) { _exit(own()); }",
    );
    let build = "echo 'int own(void) { return 0; }' | cc -shared -nostdlib -x c - -o usr/local/lib/libown.so
                 loader=$(ls lib/ld-musl-*.so.1); cc -nostdlib main.c -o main -Lusr/local/lib -lown -Lusr/lib/$(uname -m)-linux-musl -lc -Wl,-I/$loader";
    fs::create_dir_all(container.rootfs().join("usr/local/lib")).unwrap();
    // As on Alpine, which has no such file.
    fs::remove_dir_all(container.rootfs().join("etc")).unwrap();
    stdout_of(Command::new("sh").args(["-ec", build]).current_dir(container.rootfs()));
    assert_has(container.sh("/main; cat /etc/ld-musl-*.path"), "/usr/local/nvidia/lib64");
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_user_namespace_works_and_nvml_may_make_no_nodes_in_it_or_outside_one() {
    let node = tempfile::tempdir().unwrap();
    gpu_sim::Node::create(node.path(), &gpu_sim::Hardware::new("l4", 1).unwrap()).unwrap();
    for in_user_namespace in [false, true] {
        let mut container = container_of("base");
        let driver = container.rootfs().with_file_name("proc-driver");
        copy(&node.path().join("proc/driver"), &driver);
        // An earlier hook gives the container's /proc the files of a loaded driver.
        let script = r#"nsenter -m -t "$(sed 's/.*"pid": *\([0-9]*\).*/\1/')" mount -n --bind "$0" "$1""#;
        let show = json!({"path": "/bin/sh", "args": ["sh", "-c", script, driver, container.rootfs().join("proc/driver")]});
        container.config["hooks"]["createRuntime"].as_array_mut().unwrap().insert(0, show);
        if in_user_namespace {
            container.add_user_namespace();
        }

        let params = container.sh("cd /proc/driver/nvidia; ls version; echo 2>&1 >params || cat params /etc/ld.so.conf.d/00*; ldconfig -p");
        for expected in [
            "Read-only file system",
            "ModifyDeviceFiles: 0\nDeviceFileUID: 0",
            "/usr/local/nvidia/lib64/libcuda.so.1",
        ] {
            assert_has(&params, expected);
        }
        assert!(!params.contains("warning"), "{params}");
        assert_has(fs::read_to_string(driver.join("nvidia/params")).unwrap(), "ModifyDeviceFiles: 1");
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_hook_never_writes_into_a_pods_volume_and_the_driver_is_still_found() {
    let mut container = container_of("base");
    fs::remove_dir_all(container.rootfs().join("usr/share")).unwrap();
    link(container.rootfs().join("usr/share"), "/data/not/yet/there");
    let volumes = ["/etc", "/usr/bin", "/data"].map(|destination| container.add_volume(destination));
    assert_nvidia_smi_finds_nvml(&mut container);
    assert_eq!(volumes.map(names_in), [[""; 0]; 3]);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_cache_that_the_pod_mounts_stays_as_it_is() {
    let mut container = container_of("base");
    let cache = container.rootfs().with_file_name("pods-cache");
    fs::copy(container.rootfs().join("etc/ld.so.cache"), &cache).unwrap();
    let before = fs::read(&cache).unwrap();
    container
        .push("/mounts", json!({"destination": "/etc/ld.so.cache", "source": cache, "options": ["bind"]}));
    assert_nvidia_smi_finds_nvml(&mut container);
    assert_eq!(fs::read(&cache).unwrap(), before);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn the_hook_refuses_its_own_root() {
    // In a chroot, so that a hook which failed this test would harm nothing.
    let root = tempfile::tempdir().unwrap();
    copy(&e2e::program("gpu-dra-hook"), &root.path().join("hook"));
    write(
        root.path().join("volume/manifest.json"),
        fs::read(real_volume(550).join("manifest.json")).unwrap(),
    );
    write(root.path().join("config.json"), r#"{"root": {"path": "/proc/.."}}"#);
    let script = r#"mkdir "$1/proc"; mount -t proc proc "$1/proc"; echo '{"bundle": "/"}' | chroot "$1" /hook setup --volume /volume"#;
    assert_has(complaint_of(e2e::with_own_mounts(script).arg(root.path())), "it is the host's root");
}
