use std::io::ErrorKind;
use std::process::Command;

use driver_volume::Root;
use proptest::prelude::*;

use crate::{Install, seeded};

#[test]
fn links_and_dots_never_leave_the_root() {
    let install = Install::new();
    install.file("/root/etc/passwd", "inside");
    install.file("/etc/passwd", "outside");
    install.link("/root/absolute", "/etc/passwd");
    install.link("/root/a/relative", "../../../../etc");
    install.link("/root/loop", "loop");
    let root = Root::open(&install.path("/root")).unwrap();

    for path in ["absolute", "/a/relative/passwd", "../etc/passwd", "/a/relative/../etc/./passwd"] {
        assert_eq!(root.read(path, 100).unwrap(), b"inside", "{path}");
        assert_eq!(root.resolve(path).unwrap().path().to_str(), Some("/etc/passwd"));
    }
    assert!(root.resolve("loop").is_err());
}

#[test]
fn only_regular_files_within_the_limit_are_read() {
    let install = Install::new();
    install.file("/file", "12345");
    testkit::stdout_of(Command::new("mkfifo").arg(install.path("/fifo")));
    let root = Root::open(&install.path("/")).unwrap();

    assert_eq!(root.read("file", 5).unwrap().len(), 5);
    assert_eq!(root.read("file", 4).unwrap_err().kind(), ErrorKind::FileTooLarge);
    assert_eq!(root.read("fifo", 5).unwrap_err().kind(), ErrorKind::InvalidInput);
}

proptest! {
    #![proptest_config(seeded())]

    /// The kernel is the oracle.
    #[test]
    fn it_agrees_with_openat2(targets in prop::collection::vec("/?((a|d|l0|l1|l2|\\.\\.)/){0,3}(a|d|l0|l1|l2|\\.\\.)", 4)) {
        use rustix::fs::{Mode, OFlags, ResolveFlags, fstat, openat2};
        let install = Install::new();
        install.file("/d/d/a/keep", "");
        for (link, target) in ["/l0", "/d/l1", "/d/d/l2"].into_iter().zip(&targets) {
            install.link(link, target);
        }
        let directory = std::fs::File::open(install.path("/")).unwrap();
        let theirs = openat2(&directory, &targets[3], OFlags::PATH, Mode::empty(), ResolveFlags::IN_ROOT);
        // An old kernel has no answer, and a rename anywhere on the machine makes it ask for a retry.
        prop_assume!(!matches!(theirs, Err(rustix::io::Errno::NOSYS | rustix::io::Errno::AGAIN)));
        let ours = Root::open(&install.path("/")).unwrap().resolve(&targets[3]);
        prop_assert_eq!(ours.ok().map(|e| fstat(e).unwrap().st_ino), theirs.ok().map(|fd| fstat(fd).unwrap().st_ino));
    }
}
