use std::fs;
use std::os::unix::fs::MetadataExt;

use driver_volume::{Manifest, Store, Volume};
use testkit::elf::Machine::X86_64;
use testkit::{assert_has, names_in};

use crate::{Install, V};

fn setup() -> (Install, Store) {
    let install = Install::with_core("/usr/lib64", X86_64);
    let store = Store::open(install.path("/var/store")).unwrap();
    (install, store)
}

fn inode_of_cuda(volume: &Volume) -> u64 {
    volume.path().join("lib64/libcuda.so.1").metadata().unwrap().ino()
}

#[test]
fn a_volume_is_a_copy_that_anyone_can_read() {
    let (install, store) = setup();
    let original = fs::read(install.path("/usr/lib64/libcuda.so.$V")).unwrap();
    let volume = store.build(&install.find()).unwrap();
    install.file("/usr/lib64/libcuda.so.$V", "overwritten");

    assert!(volume.name().starts_with(&format!("{V}-")));
    assert_eq!(names_in(volume.path()), ["bin", "lib", "lib64", "manifest.json"]);
    assert_eq!(fs::read(volume.path().join("lib64/libcuda.so")).unwrap(), original);
    for path in ["", "lib64", "lib64/libcuda.so"] {
        assert_eq!(volume.path().join(path).metadata().unwrap().mode() & 0o7777, 0o755, "{path}");
    }
}

#[test]
fn the_same_content_is_never_copied_again_and_other_content_gets_another_volume() {
    let (install, store) = setup();
    let first = store.build(&install.find()).unwrap();
    let inode = inode_of_cuda(&first);
    let reinstalled = Install::with_core("/usr/lib/x86_64-linux-gnu", X86_64);
    for same in [&install, &reinstalled] {
        assert_eq!(inode_of_cuda(&store.build(&same.find()).unwrap()), inode);
    }

    // Same names and sizes, as after a binary patch.
    let mut patched = fs::read(install.path("/usr/lib64/libcuda.so.$V")).unwrap();
    patched[15] = 1;
    install.file("/usr/lib64/libcuda.so.$V", patched);
    let second = store.build(&install.find()).unwrap();
    assert_ne!(second.name(), first.name());
    assert_eq!(store.saved(&V.parse().unwrap()).unwrap().name(), second.name());
    assert!(store.saved(&"550.163".parse().unwrap()).is_none());
}

#[test]
fn a_driver_that_changes_meanwhile_leaves_no_volume() {
    let (install, store) = setup();
    let driver = install.find();
    install.file("/usr/lib64/libcuda.so.$V", "half written");
    assert_has(store.build(&driver).unwrap_err().to_string(), "changed meanwhile");
    assert!(names_in(install.path("/var/store")).is_empty());
}

#[test]
fn what_a_killed_build_left_is_cleared() {
    let (install, store) = setup();
    install.file("/var/store/.scratch/lib64/libcuda.so.$V", "half copied");
    assert!(store.names().unwrap().is_empty());
    let volume = store.build(&install.find()).unwrap();
    assert_eq!(names_in(install.path("/var/store")), [".last-build", volume.name()]);
}

#[test]
fn a_damaged_volume_is_repaired_where_containers_have_it_mounted() {
    let (install, store) = setup();
    let volume = store.build(&install.find()).unwrap();
    let directory = volume.path().metadata().unwrap().ino();
    fs::write(volume.path().join("lib64/libcuda.so"), "").unwrap();

    let repaired = store.build(&install.find()).unwrap();
    assert_eq!(repaired.path().metadata().unwrap().ino(), directory);
    assert_ne!(repaired.path().join("lib64/libcuda.so").metadata().unwrap().len(), 0);
}

#[test]
fn builders_side_by_side_get_one_volume() {
    let (install, store) = setup();
    let inodes = std::thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| inode_of_cuda(&store.build(&install.find()).unwrap())))
            .map(|t| t.join().unwrap())
    });
    assert_eq!(inodes, [inodes[0]; 4]);
}

#[test]
fn only_an_unused_volume_is_removed_and_nothing_else_ever() {
    let (install, store) = setup();
    install.file("/var/store/notes/keep", "");
    let volume = store.build(&install.find()).unwrap();
    let name = volume.name().to_owned();
    assert!(store.is_in_use(&name) && !store.remove(&name).unwrap());
    assert!(store.remove("notes").is_err());

    drop(volume);
    // Another test's child holds a copy of the lock from its fork to its exec.
    testkit::wait_until("the removal", || store.remove(&name).unwrap());
    assert_eq!(names_in(install.path("/var/store")), [".last-build", "notes"]);
}

#[test]
fn the_first_manifest_format_opens_also_with_later_fields() {
    let install = Install::new();
    let items =
        r#"{"bin/nvidia-smi": {"size": 1, "later": 1}, "lib64/libcuda.so": {"target": "libcuda.so.1"}}"#;
    install.file(
        "/manifest.json",
        format!(r#"{{"driverVersion": "{V}", "machine": "x86_64", "items": {items}, "later": 1}}"#),
    );
    let manifest = Manifest::read(&install.path("/")).unwrap();
    assert_eq!(
        manifest.names_in("bin").chain(manifest.names_in("lib64")).collect::<Vec<_>>(),
        ["nvidia-smi", "libcuda.so"]
    );
}

#[test]
fn a_program_is_installed_again_if_even_its_last_byte_differs_and_not_otherwise() {
    let directory = tempfile::tempdir().unwrap();
    let [source, target] = ["source", "bin/target"].map(|name| directory.path().join(name));
    let install = |last: u8| {
        let program = [vec![7; 100_000], vec![last]].concat();
        fs::write(&source, &program).unwrap();
        driver_volume::install_program(&source, &target).unwrap();
        assert!(fs::read(&target).unwrap() == program);
        target.metadata().unwrap().ino()
    };
    let [first, same, changed] = [1, 1, 2].map(install);
    assert!(first == same && same != changed);
}
