use std::fs::{self, File};

use driver_volume::elf::{Elf, Machine};
use driver_volume::ld_cache::{Cache, Library};
use testkit::{assert_has, complaint_of, link, listed_by_ldconfig, write};

use crate::{Bundle, HOOK, debian_libraries, snapshot};

#[test]
fn the_hook_is_static() {
    let hook = Elf::read(File::open(HOOK).unwrap()).unwrap();
    assert!(hook.interpreter.is_none() && hook.needed.is_empty(), "{hook:?}");
}

#[test]
fn an_empty_image_gets_a_cache_a_configuration_and_links() {
    let bundle = Bundle::new();
    bundle.run();
    assert_eq!(bundle.cached("libcuda.so.1"), "/usr/local/nvidia/lib64/libcuda.so.1");
    assert_eq!(bundle.text("/etc/ld.so.conf"), "include /etc/ld.so.conf.d/*.conf\n");
    assert!(
        bundle.report().ends_with("\n/usr/local/nvidia/lib64\n/usr/local/nvidia/lib\n")
            && !bundle.report().contains("warning")
    );
    for (path, target) in [
        ("/usr/bin/nvidia-smi", "bin/nvidia-smi"),
        ("/usr/lib/libcuda.so", "lib64/libcuda.so"),
        ("/usr/lib/gbm/nvidia-drm_gbm.so", "lib64/gbm/nvidia-drm_gbm.so"),
        ("/etc/vulkan/icd.d/nvidia_icd.json", "fixed-paths/etc/vulkan/icd.d/nvidia_icd.json"),
    ] {
        assert_eq!(bundle.link_target(path), format!("/usr/local/nvidia/{target}"));
        assert!(bundle.volume.join(target).is_file());
    }
}

#[test]
fn the_images_own_cache_entries_are_unchanged_and_a_second_run_changes_nothing() {
    let bundle = Bundle::new();
    write(bundle.at("/etc/ld.so.cache"), fs::read("/etc/ld.so.cache").unwrap());
    write(bundle.at("/etc/ld.so.conf"), "/opt/lib\n");
    let before = listed_by_ldconfig(&bundle.at("/etc/ld.so.cache"));
    bundle.run();

    let mut after = listed_by_ldconfig(&bundle.at("/etc/ld.so.cache"));
    after.retain(|entry| !entry.contains("/usr/local/nvidia/"));
    assert_eq!(after, before);
    assert_eq!(bundle.text("/etc/ld.so.conf"), "include /etc/ld.so.conf.d/00-gpu-dra.conf\n/opt/lib\n");

    let once = snapshot(bundle.at("/"));
    bundle.run();
    assert_eq!(snapshot(bundle.at("/")), once);
}

#[test]
fn a_driver_that_was_baked_into_the_image_loses() {
    let bundle = Bundle::new();
    let mut cache = Cache::default();
    cache.prefer(Library::new("libcuda.so.1", "/opt/old/libcuda.so.1", Machine::NATIVE));
    cache.prefer(Library::new(
        "libcuda.so.470.1",
        "/usr/local/nvidia/lib64/libcuda.so.470.1",
        Machine::NATIVE,
    ));
    write(bundle.at("/etc/ld.so.cache"), cache.to_bytes());
    // `docker commit` leaves empty files where the toolkit had mounts.
    write(bundle.at("/usr/bin/nvidia-smi"), "");
    write(bundle.at(&format!("{}/libcuda.so.1", debian_libraries())), "");
    bundle.run();

    assert_eq!(
        [bundle.cached("libcuda.so.1"), bundle.cached("libcuda.so.470.1")],
        ["/usr/local/nvidia/lib64/libcuda.so.1", ""]
    );
    assert_eq!(bundle.link_target("/usr/bin/nvidia-smi"), "/usr/local/nvidia/bin/nvidia-smi");
    assert_ne!(bundle.link_target(&format!("{}/libcuda.so.1", debian_libraries())), "");
}

#[test]
fn links_go_where_this_image_looks() {
    let bundle = Bundle::new();
    write(bundle.at("/usr/lib64/libc.so.6"), "");
    link(bundle.at("/lib64"), "usr/lib64");
    bundle.configure("rootfs", "relative:/nix/bin");
    bundle.run();
    assert_ne!(bundle.link_target("/usr/lib64/libcuda.so"), "");
    assert_ne!(bundle.link_target("/nix/bin/nvidia-smi"), "");
}

#[test]
fn a_musl_image_keeps_its_default_directories() {
    let bundle = Bundle::new();
    let loader = format!("ld-musl-{}", std::env::consts::ARCH);
    write(bundle.at(&format!("/lib/{loader}.so.1")), "");
    bundle.run();
    bundle.run();
    assert_eq!(
        bundle.text(&format!("/etc/{loader}.path")),
        "/lib\n/usr/local/lib\n/usr/lib\n/usr/local/nvidia/lib64\n"
    );
}

#[test]
fn a_fault_of_the_node_fails_the_container_and_says_why() {
    let bundle = Bundle::new();
    assert_has(complaint_of(bundle.command().stdin(File::open("/dev/null").unwrap())), "the OCI state");
    bundle.configure("missing", "");
    assert_has(complaint_of(&mut bundle.command()), "as the container's root");
    fs::remove_dir_all(&bundle.volume).unwrap();
    assert_has(complaint_of(&mut bundle.command()), "cannot read the library volume");
}
