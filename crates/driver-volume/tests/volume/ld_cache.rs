//! glibc's own `ldconfig` is the oracle.

use std::fs;
use std::process::Command;

use driver_volume::elf::Machine;
use driver_volume::ld_cache::{Cache, Library};
use proptest::prelude::*;
use testkit::elf::{self as fake, NATIVE};
use testkit::{listed_by_ldconfig, stdout_of};

use crate::{Install, seeded};

/// The cache that `ldconfig` writes for this machine's libraries and those in the install's `/lib`.
fn written_by_ldconfig(install: &Install, format: &str) -> Vec<u8> {
    let mut ldconfig = Command::new("/sbin/ldconfig");
    ldconfig
        .args(["-X", "-i", "-c", format, "-f", "/dev/null", "-C"])
        .args([install.path("/theirs"), install.path("/lib")]);
    stdout_of(&mut ldconfig);
    fs::read(install.path("/theirs")).unwrap()
}

fn with_libraries<'a>(paths: impl IntoIterator<Item = &'a str>) -> Install {
    let install = Install::new();
    for path in paths {
        install.elf(
            &format!("/lib/{path}"),
            fake::Library::new(NATIVE, path.rsplit('/').next().unwrap()).needs("libc.so.6"),
        );
    }
    install
}

#[test]
fn each_format_is_read_and_rewritten_with_nothing_lost() {
    let install = with_libraries([
        "libown.so.1",
        "glibc-hwcaps/x86-64-v3/libown.so.1",
        "glibc-hwcaps/x86-64-v2/libown.so.1",
    ]);
    for format in ["old", "compat", "new"] {
        let theirs = written_by_ldconfig(&install, format);
        let cache = Cache::parse(&theirs).unwrap();
        install.file("/ours", cache.to_bytes());

        let ours = listed_by_ldconfig(&install.path("/ours"));
        assert_eq!(ours.len(), cache.libraries().len());
        // In a combined file, ldconfig misplaces the names of its own hwcaps directories.
        let paths = |lines: &[String]| {
            lines.iter().map(|line| line.split(" => ").nth(1).unwrap().to_owned()).collect::<Vec<_>>()
        };
        let expected = listed_by_ldconfig(&install.path("/theirs"));
        assert_eq!(paths(&ours), paths(&expected), "{format}");
        if format == "new" {
            assert_eq!(ours, expected);
            assert!(ours.iter().any(|line| line.contains("hwcap: \"x86-64-v3\"")));
        }
    }
}

#[test]
fn a_preferred_library_comes_first_among_its_name_and_only_once() {
    let mut cache = Cache::default();
    let [image, ours] = ["/usr/lib/libcuda.so.1", "/ours/libcuda.so.1"]
        .map(|path| Library::new("libcuda.so.1", path, Machine::X86_64));
    [ours, image, ours].into_iter().for_each(|library| cache.prefer(library));
    assert_eq!(cache.libraries(), [ours, image]);
}

#[test]
fn a_small_file_that_stands_for_a_huge_cache_is_refused() {
    let (count, string_at) = (20_000u32, 48 + 24 * 20_000u32);
    let mut file = [&b"glibc-ld.so.cache1.1"[..], &count.to_ne_bytes(), &[0; 24]].concat();
    file.extend((0..count).flat_map(|_| [3, string_at, string_at, 0, 0, 0].map(u32::to_ne_bytes).concat()));
    file.extend([b'a'; 4000].into_iter().chain([0]));
    testkit::assert_has(Cache::parse(&file).unwrap_err().to_string(), "too long");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, ..seeded() })]

    #[test]
    fn the_order_is_ldconfigs(names in prop::collection::btree_set("lib([aZ_.é-]|[1-9][0-9]?[x.]){0,4}\\.so\\.[1-9][0-9]?", 40)) {
        let install = with_libraries(names.iter().map(String::as_str));
        let theirs = written_by_ldconfig(&install, "new");
        let theirs = Cache::parse(&theirs).unwrap();
        let mut ours = Cache::default();
        theirs.libraries().iter().step_by(2).chain(theirs.libraries()).for_each(|library| ours.prefer(*library));
        prop_assert!(ours.libraries().iter().map(|l| l.name).eq(theirs.libraries().iter().map(|l| l.name)));
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn whatever_damage_is_accepted_survives_a_rewrite(
        changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..4),
        cut in 0..8usize,
    ) {
        let mut cache = Cache::default();
        ["liba.so.1", "libb.so.2"].into_iter().for_each(|name| cache.prefer(Library::new(name, "/lib/libb.so.2", Machine::I386)));
        let mut bytes = cache.to_bytes();
        changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
        if let Ok(cache) = Cache::parse(&bytes[..bytes.len() - cut / 7]) {
            let rewritten = cache.to_bytes();
            prop_assert_eq!(Cache::parse(&rewritten), Ok(cache));
        }
    }
}
