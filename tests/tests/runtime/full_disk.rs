//! The plugin's own directory on a filesystem with no room left.

use std::fs;
use std::path::PathBuf;

use e2e::program;
use gpu_sim::Hardware;
use rustix::mount::{MountFlags, UnmountFlags};
use testkit::{Host, assert_has, wait_for, wait_until};

struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(place: PathBuf) -> Self {
        fs::create_dir_all(&place).unwrap();
        rustix::mount::mount("tmpfs", &place, "tmpfs", MountFlags::empty(), c"size=1m,nr_inodes=200")
            .unwrap();
        fs::create_dir(place.join("inodes")).unwrap();
        Self(place)
    }

    /// Takes every free block and inode, also those that were freed since the last time.
    fn fill(&self) {
        let mut filler = fs::File::options().create(true).append(true).open(self.0.join("filler")).unwrap();
        let error = std::io::copy(&mut std::io::repeat(0), &mut filler).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
        let mut names =
            (0..).map(|number| self.0.join(format!("inodes/{number}"))).filter(|name| !name.exists());
        let error = names.find_map(|name| fs::File::create(name).err()).unwrap();
        assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        rustix::mount::unmount(&self.0, UnmountFlags::DETACH).unwrap();
    }
}

#[test]
#[ignore = "needs root: run hack/test"]
fn a_full_disk_fails_only_new_claims_and_stops_no_restart_fault_or_release() {
    let host = Host::bare(program("gpu-dra"));
    let sim = host.install(&Hardware::new("h100", 3).unwrap());
    let disk = SmallDisk::mount(host.path("plugins"));
    let flags =
        ["--feature-gates=DynamicMIG=true", &format!("--volume-root={}", host.path("volumes").display())];
    let (plugin, kubelet) = host.start(&flags);
    let (whole, part) = (host.claim("whole", &["gpu-1"]), host.claim("part", &["gpu-0-mig-1g10gb-19-0"]));
    let devices = [&whole, &part].map(|claim| kubelet.prepare(claim).unwrap());
    let edits = devices.each_ref().map(|devices| host.edits(devices).unwrap());

    disk.fill();
    drop(plugin);
    host.api.wipe_slices();
    let (plugin, kubelet) = host.start(&flags);
    let late = host.claim("late", &["gpu-0-mig-1g10gb-19-1"]);
    assert_has(kubelet.prepare(&late).unwrap_err(), "No space left on device");
    kubelet.unprepare(&late).unwrap();
    assert_eq!([&whole, &part].map(|claim| host.edits(&kubelet.prepare(claim).unwrap()).unwrap()), edits);
    assert_eq!(sim.partitions(0).unwrap(), ["1g.10gb@0"]);

    wait_until("the slices", || host.devices().is_some());
    sim.xid(2, 48).unwrap();
    wait_for(
        "the taint",
        || host.devices().unwrap(),
        |devices| devices.iter().any(|d| !d["taints"].is_null()),
    );
    plugin.wait_for_log("cannot save the faults");
    for claim in [&part, &whole] {
        disk.fill();
        kubelet.unprepare(claim).unwrap();
    }
    assert_eq!((host.claim_files(), sim.partitions(0).unwrap()), (Vec::new(), Vec::new()));

    fs::remove_file(disk.0.join("filler")).and_then(|()| fs::remove_dir_all(disk.0.join("inodes"))).unwrap();
    wait_until("the saved fault", || host.state("faults.json").exists());
    kubelet.prepare(&late).unwrap();
}
