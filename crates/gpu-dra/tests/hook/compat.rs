use testkit::elf::{Library, NATIVE};
use testkit::{assert_has, stdout_of, write};

use crate::Bundle;

const HOSTS: &str = "/usr/local/nvidia/lib64/libcuda.so.1";

/// An image with NVIDIA's compat package, whose note lists these branches.
fn with_compat(version: &str, branches: Option<&str>) -> Bundle {
    let bundle = Bundle::new();
    let mut cuda = Library::new(NATIVE, "libcuda.so.1");
    if let Some(branches) = branches {
        let note =
            format!(r#"{{"format": 1, "CUDA version": "12.9", "driver": [{branches}], "device": [1, 2]}}"#);
        cuda = cuda.note("NVIDIA Corporation", 0, (note + "\0").as_bytes());
    }
    write(bundle.at(&format!("/usr/local/cuda-12.9/compat/libcuda.so.{version}")), cuda.bytes());
    let compiler = Library::new(NATIVE, "libnvidia-ptxjitcompiler.so.1");
    write(
        bundle.at(&format!("/usr/local/cuda-12.9/compat/libnvidia-ptxjitcompiler.so.{version}")),
        compiler.bytes(),
    );
    testkit::link(bundle.at("/usr/local/cuda"), "/usr/local/cuda-12.9");
    bundle
}

#[test]
fn a_newer_supported_libcuda_wins_everywhere_and_nvml_stays_the_hosts() {
    let bundle = with_compat("575.57.08", Some("535, 550, 570"));
    bundle.run();
    let images = "/usr/local/cuda/compat/libcuda.so.575.57.08";
    assert_eq!(
        [
            bundle.cached("libcuda.so.1"),
            bundle.cached("libcuda.so"),
            bundle.link_target("/usr/lib/libcuda.so")
        ],
        [images; 3]
    );
    assert_has(bundle.cached("libnvidia-ptxjitcompiler.so.1"), "/compat/");
    assert_has(bundle.cached("libnvidia-ml.so.1"), "/usr/local/nvidia/");
    assert_has(bundle.report(), "# libcuda: the image's 575.57.08");
    assert_has(bundle.report(), "\n/usr/local/cuda/compat\n/usr/local/nvidia/lib64\n");
}

#[test]
fn otherwise_the_hosts_wins_and_the_reason_is_written_down() {
    let two = with_compat("575.57.08", None);
    write(two.at("/usr/local/cuda-12.9/compat/libcuda.so.570.1"), "");
    for (bundle, flags, reason) in [
        (with_compat("535.104.05", None), &[][..], "535.104.05 is not newer"),
        (with_compat("590.44.01", Some("570, 580")), &[], "does not support branch 550"),
        (with_compat("575.57.08", None), &["--no-compat"], "only data-centre GPUs"),
        (two, &[], "exactly one"),
    ] {
        stdout_of(bundle.command().args(flags));
        assert_eq!(bundle.cached("libcuda.so.1"), HOSTS);
        assert_has(bundle.report(), reason);
        assert!(!bundle.report().contains("\n/usr/local/cuda/compat"));
    }
}
