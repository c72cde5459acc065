use std::process::Stdio;
use std::time::Duration;

use driver_volume::{DriverVersion, Search, Store};
use e2e::{Container, add_dlopen, test_root};
use testkit::{assert_has, names_in, stdout_of};

use crate::{assert_nvidia_smi_finds_nvml, build_volume, real_volume};

#[test]
#[ignore = "needs root: run hack/test"]
fn the_volumes_of_535_and_550_are_whole() {
    for branch in [535, 550] {
        let (root, volume) = (test_root(&format!("driver-{branch}")), real_volume(branch));
        let driver = Search::new(&root).find().unwrap();
        assert_eq!((driver.version().major(), driver.missing()), (branch, &[][..]));

        // dpkg is the oracle: every versioned library and firmware file of every package.
        let installed = stdout_of(std::process::Command::new("chroot").arg(&root).args([
            "sh",
            "-c",
            "cat /var/lib/dpkg/info/*.list",
        ]));
        let items = driver.manifest().items;
        let version = driver.version().to_string();
        let wanted: Vec<_> = installed
            .lines()
            .filter(|path| {
                path.contains(&version) && path.contains("/lib/") && root.join(&path[1..]).is_file()
            })
            .collect();
        assert!(wanted.len() > 25, "{wanted:?}");
        for path in wanted {
            let name = path.rsplit('/').next().unwrap();
            let place = match DriverVersion::of_library(name) {
                Some(_) if path.contains("i386") => format!("lib/{name}"),
                Some(_) => format!("lib64/{name}"),
                None => format!("fixed-paths/lib/firmware/nvidia/{version}/{name}"),
            };
            assert!(items.contains_key(&place), "{path} is not in the volume");
        }

        let mut container = Container::new(&test_root("base"), &volume);
        add_dlopen(&container.rootfs());
        assert_nvidia_smi_finds_nvml(&mut container);
        let loaded =
            container.sh("dlopen libcuda.so.1 libnvidia-ml.so.1 libnvidia-encode.so.1 libEGL_nvidia.so.0");
        for expected in [
            "lib64/libcuda.so.1 cuInit=100",
            "lib64/libnvidia-ml.so.1 nvmlInit=9",
            "lib64/libEGL_nvidia.so.0",
        ] {
            assert_has(&loaded, expected);
        }
        container.sh(
            "which nvidia-cuda-mps-control nvidia-cuda-mps-server
             ls -L /usr/lib/*/vdpau/libvdpau_nvidia.so.1 /usr/lib/*/gbm/nvidia-drm_gbm.so /lib/firmware/nvidia/*/gsp_tu10x.bin
             ls -L /etc/vulkan/icd.d/nvidia_icd.json /usr/share/glvnd/egl_vendor.d/10_nvidia.json
             dlopen $(cat /etc/OpenCL/vendors/nvidia.icd)",
        );
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_kill_at_any_moment_of_a_build_leaves_no_half_volume() {
    let (root, output) = (test_root("driver-550"), tempfile::tempdir_in("/var/tmp").unwrap());
    let store = Store::open(output.path()).unwrap();
    let copied = || names_in(output.path().join(".scratch/lib64")).len();
    for files in [1, 10, 30] {
        let mut build = build_volume(&root, output.path()).stdout(Stdio::null()).spawn().unwrap();
        // The next build first clears what the last one left.
        while build.try_wait().unwrap().is_none() && copied() < files {
            std::thread::sleep(Duration::from_millis(1));
        }
        build.kill().and_then(|()| build.wait()).unwrap();
        let is_whole = store.saved(Search::new(&root).find().unwrap().version()).is_some();
        assert_eq!(store.names().unwrap().len(), usize::from(is_whole));
    }
    let volume = stdout_of(&mut build_volume(&root, output.path()));
    stdout_of(std::process::Command::new("diff").arg("-r").arg(volume.trim_end()).arg(real_volume(550)));
    assert_eq!(names_in(output.path()).len(), 2, "the volume and the note of the last build");
}
