use std::process::Command;

use driver_volume::Store;
use driver_volume::elf::Machine;
use testkit::assert_has;
use testkit::elf::Library;
use testkit::elf::Machine::{Aarch64, I386, X86_64};

use crate::{Install, V, source};

#[test]
fn each_known_layout_is_found_without_a_cache() {
    for (libraries, programs) in [
        ("/usr/lib/x86_64-linux-gnu", "/usr/bin"), // Ubuntu, and the GPU Operator
        ("/usr/lib64", "/usr/bin"),                // RHEL
        ("/lib64", "/bin"),                        // GKE
        ("/usr/local/glibc/usr/lib", "/usr/local/bin"), // Talos
        ("/usr/local/glibc/lib", "/usr/local/bin"), // earlier Talos
        ("/usr/lib/nvidia/tesla", "/usr/libexec/nvidia/tesla/bin"), // Bottlerocket
        ("/opt/nvidia/current/usr/lib64", "/opt/bin"), // Flatcar
        ("/var/lib/nvidia/lib64", "/var/lib/nvidia/bin"), // Container-Optimized OS
        ("/usr/lib", "/usr/bin"),                  // later Bottlerocket
    ] {
        let install = Install::with_core(libraries, X86_64);
        install
            .library(&format!("{libraries}/libnvidia-ptxjitcompiler.so.$V"), "libnvidia-ptxjitcompiler.so.1");
        install.library(&format!("{programs}/nvidia-smi"), "");
        let driver = install.find();
        assert_eq!(driver.version().to_string(), V);
        assert_eq!(source(&driver, "lib64/libcuda.so.1"), format!("{libraries}/libcuda.so.$V"));
        assert_eq!(source(&driver, "bin/nvidia-smi"), format!("{programs}/nvidia-smi"));
        assert_eq!(driver.missing(), []);
    }
}

#[test]
fn debians_absolute_alternatives_resolve_inside_the_root_and_both_directories_count() {
    let (parent, current) = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu/nvidia/tesla-550");
    let install = Install::with_core(current, X86_64);
    install.link("/lib", "usr/lib");
    install.link(&format!("{parent}/libnvidia-ml.so.1"), "/etc/alternatives/nvml");
    install.link("/etc/alternatives/nvml", &format!("{current}/libnvidia-ml.so.$V"));
    install.cache("/etc/ld.so.cache", &["/lib/x86_64-linux-gnu/libnvidia-ml.so.1"]);
    install.library(&format!("{parent}/libnvidia-eglcore.so.$V"), "libnvidia-eglcore.so.$V");
    install.library("/usr/lib/nvidia/tesla-550/nvidia-smi", "");
    install.link("/usr/bin/nvidia-smi", "/etc/alternatives/smi");
    install.link("/etc/alternatives/smi", "/usr/lib/nvidia/tesla-550/nvidia-smi");

    let driver = install.find();
    assert_eq!(source(&driver, "lib64/libcuda.so.1"), format!("{current}/libcuda.so.$V"));
    assert_eq!(source(&driver, "lib64/libnvidia-eglcore.so.$V"), format!("{parent}/libnvidia-eglcore.so.$V"));
    assert_eq!(source(&driver, "bin/nvidia-smi"), "/usr/lib/nvidia/tesla-550/nvidia-smi");
}

#[test]
fn nixos_links_lead_into_its_store_and_its_programs_run_with_the_usual_loader() {
    let (package, profile) = ("/nix/store/a-nvidia-x11", "/nix/store/b-graphics-drivers");
    let install = Install::with_core(&format!("{package}/lib"), X86_64);
    install.link("/run/opengl-driver", profile);
    for name in ["libnvidia-ml.so.$V", "libcuda.so.$V"] {
        install.link(&format!("{profile}/lib/{name}"), &format!("{package}/lib/{name}"));
    }
    let icd = format!(r#"{{"library_path": "{package}/lib/libGLX_nvidia.so.0"}}"#);
    install.file(&format!("{profile}/share/vulkan/icd.d/nvidia_icd.x86_64.json"), icd);
    install.link("/run/current-system", "/nix/store/c-system");
    install.link("/nix/store/c-system/sw/bin/nvidia-smi", &format!("{package}/nvidia-smi"));
    let loader = Machine::NATIVE.loader().rsplit('/').next().unwrap();
    let build = format!(
        "echo 'int main() {{ return 7; }}' | cc -x c - -o nvidia-smi -Wl,-I/nix/store/d-glibc/lib/{loader}"
    );
    testkit::stdout_of(Command::new("sh").args(["-ec", &build]).current_dir(install.path(package)));

    let volume = Store::open(install.path("volumes")).unwrap().build(&install.find()).unwrap();
    assert!(volume.path().join("lib64/libcuda.so.1").is_file());
    let icd =
        std::fs::read_to_string(volume.path().join("fixed-paths/etc/vulkan/icd.d/nvidia_icd.x86_64.json"));
    assert_eq!(icd.unwrap(), r#"{"library_path": "libGLX_nvidia.so.0"}"#);
    if Machine::NATIVE == Machine::X86_64 {
        assert_eq!(Command::new(volume.path().join("bin/nvidia-smi")).status().unwrap().code(), Some(7));
    }
}

#[test]
fn an_expected_part_that_is_missing_is_reported() {
    let install = Install::with_core("/usr/lib64", X86_64);
    install.library("/usr/lib64/libEGL_nvidia.so.$V", "libEGL_nvidia.so.0");
    install.library("/usr/bin/nvidia-cuda-mps-control", "");
    let needed_by = || Vec::from_iter(install.find().missing().iter().map(|part| part.needed_by.clone()));
    assert_eq!(needed_by(), ["time-slicing", "CUDA's PTX compilation", "MPS", "EGL"]);

    install.file("/usr/share/glvnd/egl_vendor.d/10_nvidia.json", "{}");
    ["nvidia-smi", "nvidia-cuda-mps-server"]
        .iter()
        .for_each(|name| install.library(&format!("/usr/sbin/{name}"), ""));
    assert_eq!(needed_by(), ["CUDA's PTX compilation"]);
}

#[test]
fn a_jetson_and_wsl_are_named_but_a_usual_driver_on_a_tegra_board_is_found() {
    for (sign, name, with_usual_driver) in
        [("/etc/nv_tegra_release", "a Jetson", true), ("/dev/dxg", "WSL", false)]
    {
        let (bare, usual) = (Install::new(), Install::with_core("/usr/lib64", X86_64));
        [&bare, &usual].iter().for_each(|install| install.file(sign, ""));
        assert_has(bare.search().find().unwrap_err().to_string(), name);
        assert_eq!(usual.search().find().is_ok(), with_usual_driver);
    }
}

#[test]
fn an_unknown_directory_is_reached_through_either_cache_or_an_extra_directory() {
    for cache in ["/etc/ld.so.cache", "/usr/local/glibc/etc/ld.so.cache"] {
        let install = Install::with_core("/opt/odd", X86_64);
        assert!(install.search().find().is_err());
        let mut search = install.search();
        search.extra_directories.push("/opt/odd".into());
        install.file("/opt/odd/nvidia-modprobe", "");
        assert_eq!(
            search.find().unwrap().host_program("nvidia-modprobe"),
            Some("/opt/odd/nvidia-modprobe".into())
        );

        install.cache(cache, &[&format!("/opt/odd/libnvidia-ml.so.{V}")]);
        assert_eq!(source(&install.find(), "lib64/libcuda.so"), "/opt/odd/libcuda.so.$V");
    }
}

#[test]
fn the_class_decides_the_directory_and_the_machine_must_match() {
    let install = Install::with_core("/usr/lib64", X86_64);
    install.elf("/usr/lib/libcuda.so.$V", Library::new(I386, "libcuda.so.1"));
    install.elf("/usr/lib/aarch64-linux-gnu/libnvidia-ml.so.$V", Library::new(Aarch64, "libnvidia-ml.so.1"));
    install.elf("/usr/lib64/libnvcuvid.so.$V", Library::new(Aarch64, "libnvcuvid.so.1"));
    install.elf("/usr/bin/nvidia-smi", Library::new(Aarch64, ""));

    let paths = ["lib/libcuda.so.1", "lib64/libnvidia-ml.so.1", "lib64/libnvcuvid.so.1", "bin/nvidia-smi"];
    let x86 = install.find();
    assert_eq!(
        paths.map(|path| source(&x86, path)),
        ["/usr/lib/libcuda.so.$V", "/usr/lib64/libnvidia-ml.so.$V", "", ""]
    );

    let mut search = install.search();
    search.machine = Machine::Aarch64;
    let arm = search.find().unwrap();
    let expected = [
        "",
        "/usr/lib/aarch64-linux-gnu/libnvidia-ml.so.$V",
        "/usr/lib64/libnvcuvid.so.$V",
        "/usr/bin/nvidia-smi",
    ];
    assert_eq!(paths.map(|path| source(&arm, path)), expected);
}

#[test]
fn among_several_versions_the_linked_one_wins_unless_another_is_asked_for() {
    let install = Install::with_core("/usr/lib64", X86_64);
    install.library("/usr/lib64/libnvidia-ml.so.535.104.05", "libnvidia-ml.so.1");
    install.link("/usr/lib64/libnvidia-ml.so.1", "libnvidia-ml.so.$V");
    assert_eq!(install.find().version().to_string(), V);

    let mut search = install.search();
    search.version = "535.104.05".parse().ok();
    let older = search.find().unwrap();
    assert_eq!(source(&older, "lib64/libnvidia-ml.so.1"), "/usr/lib64/libnvidia-ml.so.535.104.05");
    assert_eq!(source(&older, "lib64/libcuda.so.1"), "");

    search.version = "580.95.05".parse().ok();
    assert_eq!(search.find().unwrap_err().other_version, V.parse().ok());
}

#[test]
fn finding_nothing_lists_each_place_and_its_reason() {
    let install = Install::new();
    install.file("/etc/ld.so.cache", "garbage");
    install.cache(
        "/usr/local/glibc/etc/ld.so.cache",
        &["/opt/stubs/libnvidia-ml.so", "/gone/libnvidia-ml.so.1"],
    );
    install.library("/opt/stubs/libnvidia-ml.so", "libnvidia-ml.so.1");
    install.library("/usr/lib64/libz.so.1", "libz.so.1");
    install.library("/usr/local/lib/libnvidia-ml.so.1", "libnvidia-ml.so.1");
    install.elf("/usr/lib/libnvidia-ml.so.$V", Library::new(I386, "libnvidia-ml.so.1"));
    install.file("/lib64/libnvidia-ml.so.$V", &Library::new(X86_64, "libnvidia-ml.so.1").bytes()[..330]);

    let message = install.search().find().unwrap_err().to_string().replace(V, "$V");
    for line in [
        "/etc/ld.so.cache: damaged",
        "/opt/stubs/libnvidia-ml.so: is a stub",
        "/gone/libnvidia-ml.so.1: does not exist",
        "/usr/lib64: has no libnvidia-ml.so",
        "/usr/local/lib/libnvidia-ml.so.1: libnvidia-ml.so.1 has no driver version",
        "/usr/lib/libnvidia-ml.so.$V: is for I386",
        "/lib64/libnvidia-ml.so.$V: truncated",
        "/usr/lib/nvidia/tesla: does not exist",
    ] {
        assert_has(&message, line);
    }
}

#[test]
fn a_stamp_goes_stale_only_when_a_search_could_differ() {
    let install = Install::new();
    install.file("/usr/share/doc/a", "");
    let absent = install.search().find().unwrap_err().stamp;
    install.file("/usr/share/doc/b", "");
    assert!(absent.is_current());
    install.library("/usr/lib64/libnvidia-ml.so.$V", "libnvidia-ml.so.1");
    assert!(!absent.is_current());

    let driver = install.find();
    assert!(driver.stamp().is_current());
    install.file("/usr/lib64/libnvidia-ml.so.$V", "overwritten in place");
    assert!(!driver.stamp().is_current());
}
