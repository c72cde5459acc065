//! Whatever order an image's loader searches in, it finds the driver, and only one version of it.

use std::fs;
use std::process::Command;

use e2e::{Container, repository};
use testkit::{assert_has, stdout_of};

use crate::{HOSTS_CUDA, assert_nvidia_smi_finds_nvml, container_of};

const NIX_GLIBC: &str = "/nix/store/-glibc/lib/";

fn in_root(container: &Container, script: &str) {
    let mut command = Command::new("sh");
    stdout_of(
        command
            .args(["-ec", script])
            .arg(repository("tests/fixtures/dlopen.c"))
            .current_dir(container.rootfs()),
    );
}

/// As Nix builds one: glibc's loader is in the store, and its cache and its directories are there too.
fn nix_image(linker_flags: &str) -> Container {
    let container = container_of("base");
    in_root(
        &container,
        &format!(
        "mkdir -p .{NIX_GLIBC}; mv usr/lib/x86_64-linux-gnu/* .{NIX_GLIBC}; rm -r lib64 usr/lib64 etc/ld.so*
         cc $0 -o usr/bin/dlopen -Wl,-I{NIX_GLIBC}ld-linux-x86-64.so.2 {linker_flags}"
    ),
    );
    let path = container.rootfs().join(&NIX_GLIBC[1..]).join("ld-linux-x86-64.so.2");
    let mut loader = fs::read(&path).unwrap();
    for (usual, own) in [
        ("/etc/ld.so.cache\0", "/nix/ld.so.cache\0"),
        (
            "/lib/x86_64-linux-gnu/\0/usr/lib/x86_64-linux-gnu/\0/lib/\0/usr/lib/\0",
            "/nix/store/-glibc/lib/\0/nix/lib/x86_64-linux-gnu/\0/nix/\0/nix/lib/\0",
        ),
    ] {
        let at = loader.windows(usual.len()).position(|text| text == usual.as_bytes()).unwrap();
        loader[at..at + usual.len()].copy_from_slice(own.as_bytes());
    }
    fs::write(path, loader).unwrap();
    container
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_loader_that_reads_no_cache_finds_the_driver() {
    for (variable, linker_flags) in [("/usr/lib64/", ""), ("", "-Wl,-rpath,/run/opengl-driver/lib"), ("", "")]
    {
        let mut container = nix_image(linker_flags);
        container.config["root"]["readonly"] = true.into();
        container.push("/process/env", format!("LD_LIBRARY_PATH={variable}").into());
        let loaded = stdout_of(&mut container.command(&["dlopen", "libcuda.so.1", "libnvidia-encode.so.1"]));
        assert_has(loaded, HOSTS_CUDA);
    }
}

/// An image with the `libcuda` and the PTX compiler of another driver in `directory`. Both answer with its branch.
fn with_driver(version: &str, directory: &str) -> Container {
    let container = container_of("base");
    in_root(&container, &format!(
        "mkdir -p .{directory}; cd .{directory}
         for name in libcuda libnvidia-ptxjitcompiler; do
           echo 'int cuInit(void) {{ return {}; }}' | cc -shared -Wl,-soname,$name.so.1 -x c - -o $name.so.{version}
           ln -s $name.so.{version} $name.so.1
         done",
        &version[..3]
    ));
    container
}

fn forbid_compat(container: &mut Container) {
    container.push("/hooks/createRuntime/0/args", "--no-compat".into());
}

const LOAD: &str = "dlopen libcuda.so.1 libnvidia-ptxjitcompiler.so.1";

#[test]
#[ignore = "needs root: run hack/test"]
fn where_the_hosts_libcuda_is_chosen_the_images_never_loads() {
    for (version, directory, is_geforce) in [
        ("590.48.01", "/usr/local/cuda/compat", true),
        ("535.104.05", "/usr/local/cuda/compat", false),
        ("590.48.01", "/usr/lib/x86_64-linux-gnu", false),
        ("535.104.05", "/opt/own", false),
    ] {
        for in_run_path in [false, true] {
            let mut container = with_driver(version, directory);
            if is_geforce {
                forbid_compat(&mut container);
            }
            match in_run_path {
                true => in_root(&container, &format!("cc $0 -o usr/bin/dlopen -Wl,-rpath,{directory}")),
                false => container.push("/process/env", format!("LD_LIBRARY_PATH={directory}").into()),
            }
            let loaded = stdout_of(&mut container.command(&Vec::from_iter(LOAD.split(' '))));
            assert!(
                loaded.contains(HOSTS_CUDA) && loaded.matches("cuInit").count() == 1,
                "{directory}: {loaded}"
            );
            let later = container.sh(&format!("ldconfig {directory}; {LOAD}; cat /etc/ld.so.conf.d/00*"));
            assert_has(&later, HOSTS_CUDA);
            assert_has(later, "libcuda: the host's 550");
        }
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn an_entry_point_that_adds_the_compat_directory_later_gets_the_hosts_libcuda_too() {
    let mut container = with_driver("590.48.01", "/usr/local/cuda/compat");
    forbid_compat(&mut container);
    assert_has(container.sh(&format!("LD_LIBRARY_PATH=/usr/local/cuda/compat {LOAD}")), HOSTS_CUDA);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn where_the_images_compat_libcuda_is_chosen_it_wins_on_every_search_path() {
    let mut container = with_driver("575.57.08", "/usr/local/cuda/compat");
    container.push("/hooks/createRuntime", container.config["hooks"]["createRuntime"][0].clone());
    for search_path in ["", "/usr/local/nvidia/lib:/usr/local/nvidia/lib64", "/run/opengl-driver/lib"] {
        let loaded = container.sh(&format!(
            "LD_LIBRARY_PATH={search_path} {LOAD} libnvidia-ml.so.1; cat /etc/ld.so.conf.d/00*"
        ));
        assert_eq!(loaded.matches("cuInit=575").count(), 2, "{loaded}");
        assert!(loaded.contains("nvmlInit=9") && !loaded.contains("warning"), "{loaded}");
    }
    assert_has(
        container.sh("ldconfig; dlopen libcuda.so.1; touch /usr/local/nvidia/lib64/.host/a 2>&1 || true"),
        "575\ntouch",
    );
    assert_nvidia_smi_finds_nvml(&mut container);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn another_drivers_library_in_a_pods_mount_fails_the_start_and_a_copy_of_the_hosts_does_not() {
    let mut container = container_of("base");
    let mounted = container.add_volume("/usr/local/nvidia").join("lib64");
    container.push("/process/env", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64".into());
    testkit::write(mounted.join("libcuda.so.1"), "another driver's");
    assert_has(container.refusal(), "libcuda.so.1 is not the library of this node's");

    let mut library = fs::read(crate::real_volume(550).join("lib64/libcuda.so.1")).unwrap();
    *library.last_mut().unwrap() ^= 1;
    fs::write(mounted.join("libcuda.so.1"), &library).unwrap();
    assert_has(container.refusal(), "libcuda.so.1 is not the library of this node's");

    *library.last_mut().unwrap() ^= 1;
    fs::write(mounted.join("libcuda.so.1"), library).unwrap();
    assert_has(container.sh("dlopen libcuda.so.1"), HOSTS_CUDA);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_mount_on_the_search_path_is_no_obstacle_if_it_comes_after_the_driver_or_is_only_large() {
    let mut container = container_of("base");
    let [stale, large] = ["/stale", "/data"].map(|place| container.add_volume(place));
    testkit::write(stale.join("libcuda.so.1"), "another driver's");
    stdout_of(Command::new("sh").args(["-ec", "seq 100001 | xargs touch"]).current_dir(large));
    container.push("/process/env", "LD_LIBRARY_PATH=/data:/usr/local/nvidia/lib64:/stale".into());
    assert_has(container.sh("dlopen libcuda.so.1"), HOSTS_CUDA);
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_loader_in_a_mount_fails_the_start_only_if_it_is_used_and_nothing_leads_it_to_the_driver() {
    let store = nix_image("");
    let with = |place: &str, linker_flags: &str| {
        let mut container = container_of("base");
        container.mount(&store.rootfs().join(&NIX_GLIBC[1..]), place, "ro");
        in_root(&container, &format!("cc $0 -o usr/bin/dlopen -Wl,-rpath,{place} {linker_flags}"));
        container
    };
    let mut unused = with(NIX_GLIBC, "");
    unused.add_volume("/run");
    assert_has(unused.sh("dlopen libcuda.so.1"), HOSTS_CUDA);

    let mut used = with("/opt/glibc", "-Wl,-I/opt/glibc/ld-linux-x86-64.so.2");
    let output = used.command(&["dlopen", "libcuda.so.1"]).output().unwrap();
    assert_has(
        String::from_utf8_lossy(&output.stderr),
        "the loader in /opt/glibc can't be told where the driver is",
    );
}
