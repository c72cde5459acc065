use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use testkit::{assert_has, link, stdout_of, write};

use crate::{Bundle, snapshot};

/// Every path that the hook reads or writes, and the directories above them.
const TOUCHED: [&str; 15] = [
    "/etc",
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/ld.so.conf.d",
    "/etc/ld.so.conf.d/00-gpu-dra.conf",
    "/etc/vulkan",
    "/usr",
    "/usr/bin",
    "/usr/bin/nvidia-smi",
    "/usr/lib",
    "/usr/lib/libcuda.so",
    "/usr/local/cuda/compat",
    "/usr/local/cuda/compat/libcuda.so.575.57.08",
    "/proc/driver/nvidia",
    "/proc/driver/nvidia/params",
];

#[test]
fn whatever_stands_at_a_path_the_hook_succeeds_and_writes_nothing_outside() {
    // Each trap gets a path in the image, and a directory outside the image that holds `file`.
    let traps: [fn(&Path, &Path); 9] = [
        |path, outside| link(path, outside),
        |path, outside| link(path, outside.join("file")),
        |path, outside| link(path, outside.join("absent")),
        |path, outside| link(path, Path::new(&"../".repeat(20)).join(outside.strip_prefix("/").unwrap())),
        |path, _| link(path, path.file_name().unwrap()),
        |path, outside| fs::hard_link(outside.join("file"), path).unwrap(),
        |path, _| drop(stdout_of(Command::new("mkfifo").arg(path))),
        |path, _| write(path.join("occupied"), ""),
        |path, _| File::create(path).unwrap().set_len(1 << 40).unwrap(),
    ];
    let bundle = Bundle::new();
    let outside = bundle.directory.path().join("outside");
    write(outside.join("file"), "the host's");
    let before = snapshot(outside.clone());
    for (path, (number, trap)) in
        TOUCHED.into_iter().flat_map(|path| traps.iter().enumerate().map(move |trap| (path, trap)))
    {
        fs::remove_dir_all(bundle.at("/")).unwrap();
        fs::create_dir_all(bundle.at(path).parent().unwrap()).unwrap();
        trap(&bundle.at(path), &outside);
        let mut hook = bundle.command().stderr(File::create("/dev/null").unwrap()).spawn().unwrap();
        let status = testkit::wait_for("the hook to end", || hook.try_wait().unwrap(), Option::is_some);
        assert!(status.unwrap().success(), "trap {number} at {path}");
        assert_eq!(snapshot(outside.clone()), before, "trap {number} at {path}");
    }
}

#[test]
fn a_damaged_cache_is_replaced() {
    let real = fs::read("/etc/ld.so.cache").unwrap();
    for damaged in [&b""[..], b"garbage", &real[..60], &real[..real.len() / 2]] {
        let bundle = Bundle::new();
        write(bundle.at("/etc/ld.so.cache"), damaged);
        bundle.run();
        assert_eq!(bundle.cached("libcuda.so.1"), "/usr/local/nvidia/lib64/libcuda.so.1");
    }
}

#[test]
fn a_huge_cache_is_left_alone_and_every_library_is_linked_instead() {
    let bundle = Bundle::new();
    write(bundle.at("/etc/ld.so.cache"), "");
    File::create(bundle.at("/etc/ld.so.cache")).unwrap().set_len(1 << 30).unwrap();
    bundle.run();
    assert_eq!(bundle.at("/etc/ld.so.cache").metadata().unwrap().len(), 1 << 30);
    assert_ne!(bundle.link_target("/usr/lib/libnvidia-ptxjitcompiler.so.1"), "");
    assert_has(bundle.report(), "# warning: cannot update /etc/ld.so.cache: over the limit");
}
