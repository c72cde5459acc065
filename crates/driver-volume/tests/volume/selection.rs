use driver_volume::{Driver, Store};
use testkit::assert_has;
use testkit::elf::Library;
use testkit::elf::Machine::X86_64;

use crate::{Install, V, source};

fn rhel() -> Install {
    Install::with_core("/usr/lib64", X86_64)
}

fn reason_for(driver: &Driver, name: &str) -> String {
    let name = name.replace("$V", V);
    assert_eq!(source(driver, &format!("lib64/{name}")), "", "{name} is in the volume");
    driver.left_out().iter().find(|file| file.path.ends_with(&name)).unwrap().reason.clone()
}

#[test]
fn sonames_cache_names_and_the_extra_names_become_links() {
    let install = rhel();
    for (file, soname) in [
        ("libGLX_nvidia", "libGLX_nvidia.so.0"),
        ("libnvidia-allocator", "libnvidia-allocator.so.1"),
        ("libnvidia-opticalflow", "libnvidia-opticalflow.so.1"),
        ("libnvidia-nvvm", "libnvidia-nvvm.so.4"),
        ("vdpau/libvdpau_nvidia", "libvdpau_nvidia.so.1"),
        ("libnvidia-cfg", "../../bin/escape.so"),
    ] {
        install.library(&format!("/usr/lib64/{file}.so.$V"), soname);
    }
    install.link("/opt/libnvvm-alias.so.9", "/usr/lib64/libnvidia-nvvm.so.$V");
    install.cache("/etc/ld.so.cache", &["/opt/libnvvm-alias.so.9"]);

    let driver = install.find();
    for (link, file) in [
        ("libcuda.so", "libcuda"),
        ("libGLX_nvidia.so.0", "libGLX_nvidia"),
        ("libGLX_indirect.so.0", "libGLX_nvidia"),
        ("libnvidia-opticalflow.so", "libnvidia-opticalflow"),
        ("libnvidia-nvvm.so.4", "libnvidia-nvvm"),
        ("libnvvm-alias.so.9", "libnvidia-nvvm"),
        ("gbm/nvidia-drm_gbm.so", "libnvidia-allocator"),
        ("vdpau/libvdpau_nvidia.so.1", "vdpau/libvdpau_nvidia"),
    ] {
        assert_eq!(source(&driver, &format!("lib64/{link}")), format!("/usr/lib64/{file}.so.$V"), "{link}");
    }
    assert!(!driver.manifest().items.keys().any(|path| path.contains("escape")));
}

#[test]
fn a_new_library_needs_no_list_and_those_with_their_own_version_are_known() {
    let install = rhel();
    install.library("/usr/lib64/libnvidia-not-invented-yet.so.$V", "libnvidia-not-invented-yet.so.1");
    install.library("/usr/lib64/libnvidia-egl-gbm.so.1.1.2", "libnvidia-egl-gbm.so.1");
    install.library("/usr/lib64/libnvidia-nvvm70.so.4", "libnvidia-nvvm70.so.4");
    install.library("/usr/lib64/libcudart.so.12.4.127", "libcudart.so.12");
    install.library("/usr/lib64/libnvidia-container.so.1.17.8", "libnvidia-container.so.1");

    let driver = install.find();
    let has = |name: &str| !source(&driver, &format!("lib64/{name}")).is_empty();
    assert_eq!(
        ["libnvidia-not-invented-yet.so.1", "libnvidia-egl-gbm.so.1", "libnvidia-nvvm70.so.4"].map(has),
        [true; 3]
    );
    assert_eq!(["libcudart.so.12", "libnvidia-container.so.1"].map(has), [false; 2]);
}

#[test]
fn a_gl_library_with_a_neutral_name_goes_in_only_if_it_is_nvidias_own_and_hides_no_loader() {
    let install = rhel();
    let own = |soname| Library::new(X86_64, soname).needs(&format!("libnvidia-glsi.so.{V}"));
    install.elf("/usr/lib64/libGL.so.$V", own("libGL.so.1"));
    install.elf("/usr/lib64/libEGL.so.$V", own("libEGL.so.1"));
    install.elf("/usr/lib64/libEGL_nvidia.so.$V", own("libEGL_nvidia.so.0"));
    install.elf(
        "/usr/lib64/libGLESv2.so.$V",
        Library::new(X86_64, "libGLESv2.so.2").needs("libGLdispatch.so.0"),
    );
    // NVIDIA's real one needs no other library of the driver.
    install.library("/usr/lib64/libGLESv1_CM_nvidia.so.$V", "libGLESv1_CM_nvidia.so.1");

    let driver = install.find();
    for name in ["libGL.so.1", "libEGL_nvidia.so.0", "libGLESv1_CM_nvidia.so.1"] {
        assert_ne!(source(&driver, &format!("lib64/{name}")), "", "{name}");
    }
    assert_has(reason_for(&driver, "libGLESv2.so.$V"), "vendor-neutral");
    assert_has(reason_for(&driver, "libEGL.so.$V"), "would hide the image's loader");
    assert_eq!(source(&driver, "lib64/libEGL.so.1"), "");
}

#[test]
fn the_old_tls_abi_stubs_other_versions_and_host_tools_stay_out() {
    let install = rhel();
    let tls = |abi: [u32; 3]| {
        let note = [0, abi[0], abi[1], abi[2]].map(u32::to_le_bytes).concat();
        Library::new(X86_64, &format!("libnvidia-tls.so.{V}")).note("GNU", 1, &note)
    };
    install.elf("/opt/a/libnvidia-tls.so.$V", tls([2, 2, 5]));
    install.elf("/usr/lib64/libnvidia-tls.so.$V", tls([2, 3, 99]));
    install.library("/opt/stubs/libnvcuvid.so.$V", "libnvcuvid.so.1");
    install.library("/opt/compat/libnvidia-nvvm.so.$V", "libnvidia-nvvm.so.4");
    install.library("/usr/lib64/libnvidia-encode.so.535.104.05", "libnvidia-encode.so.1");
    install.library("/usr/lib64/libnvidia-gtk3.so.$V", "libnvidia-gtk3.so.$V");
    install.library("/usr/bin/nvidia-modprobe", "");
    let mut search = install.search();
    search.extra_directories = ["/opt/a", "/opt/stubs", "/opt/compat"].map(Into::into).into();

    let driver = search.find().unwrap();
    assert_eq!(source(&driver, "lib64/libnvidia-tls.so.$V"), "/usr/lib64/libnvidia-tls.so.$V");
    assert_has(reason_for(&driver, "libnvcuvid.so.$V"), "stub");
    assert_has(reason_for(&driver, "libnvidia-nvvm.so.$V"), "forward-compatibility");
    assert_has(reason_for(&driver, "libnvidia-encode.so.535.104.05"), "is version 535.104.05");
    assert_has(reason_for(&driver, "libnvidia-gtk3.so.$V"), "host's own tools");
    assert_eq!(source(&driver, "bin/nvidia-modprobe"), "");
}

#[test]
fn a_needed_driver_library_that_is_missing_is_reported() {
    let install = rhel();
    let egl = Library::new(X86_64, "libEGL_nvidia.so.0").needs("libX11.so.6").needs("libcuda.so.1");
    install.elf("/usr/lib64/libEGL_nvidia.so.$V", egl.needs(&format!("libnvidia-glsi.so.{V}")));
    let missing: Vec<_> =
        install.find().missing().iter().map(|m| format!("{} {}", m.needed_by, m.library)).collect();
    let linked = Vec::from_iter(missing.into_iter().filter(|part| part.starts_with("lib")));
    assert_eq!(linked, [format!("libEGL_nvidia.so.{V} lib64/libnvidia-glsi.so.{V}")]);
}

#[test]
fn firmware_and_loader_files_get_their_fixed_paths_without_host_directories() {
    let install = rhel();
    install.file("/lib/firmware/nvidia/$V/gsp_tu10x.bin", "firmware");
    install.file("/lib/firmware/nvidia/535.104.05/gsp_tu10x.bin", "old firmware");
    install.file(
        "/usr/share/vulkan/icd.d/nvidia_icd.x86_64.json",
        r#"{"library_path": "/usr/lib64/libGLX_nvidia.so.0"}"#,
    );
    install.file(
        "/usr/share/vulkan/icd.d/nvidia_icd.i686.json",
        r#"{"library_path": "/usr/lib/libGLX_nvidia.so.0"}"#,
    );
    install.file("/usr/share/vulkan/icd.d/radeon_icd.json", "{}");
    install.file("/vulkan/implicit_layer.d/nvidia_layers.json", "{}");
    install.file("/usr/share/glvnd/egl_vendor.d/10_nvidia.json", "{}");
    install.file("/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json", "{}");
    install.file("/etc/OpenCL/vendors/nvidia.icd", "libnvidia-opencl.so.1\n");
    install.file("/usr/share/nvidia/nvoptix.bin", "weights");

    let volume = Store::open(install.path("/store")).unwrap().build(&install.find()).unwrap();
    let fixed: Vec<_> = volume.manifest().fixed_paths().collect();
    let expected = [
        "/etc/OpenCL/vendors/nvidia.icd",
        "/etc/vulkan/icd.d/nvidia_icd.i686.json",
        "/etc/vulkan/implicit_layer.d/nvidia_layers.json",
        &format!("/lib/firmware/nvidia/{V}/gsp_tu10x.bin"),
        "/usr/share/egl/egl_external_platform.d/15_nvidia_gbm.json",
        "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
        "/usr/share/nvidia/nvoptix.bin",
    ];
    assert_eq!(fixed.iter().map(|(place, _)| *place).collect::<Vec<_>>(), expected);
    let icd = std::fs::read_to_string(volume.path().join(fixed[1].1)).unwrap();
    assert_eq!(icd, r#"{"library_path": "libGLX_nvidia.so.0"}"#);
}
