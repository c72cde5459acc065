use std::io::{Cursor, Read, Seek, SeekFrom};

use driver_volume::elf::{Elf, ElfError, Machine};
use proptest::prelude::*;
use testkit::elf::{self as fake, Library};

use crate::seeded;

fn sample(machine: fake::Machine) -> Vec<u8> {
    Library::new(machine, "liba.so.1")
        .needs("libb.so.2")
        .needs("libc.so.6")
        .note("Owner", 7, b"data!")
        .bytes()
}

#[test]
fn names_notes_and_the_machine_are_read_in_both_classes() {
    for (written, read) in [(fake::Machine::I386, Machine::I386), (fake::Machine::Aarch64, Machine::Aarch64)]
    {
        let elf = Elf::read(Cursor::new(sample(written))).unwrap();
        assert_eq!((elf.machine, elf.soname.as_deref()), (Some(read), Some("liba.so.1")));
        assert_eq!(elf.needed, ["libb.so.2", "libc.so.6"]);
        assert_eq!(
            (&*elf.notes[0].owner, elf.notes[0].kind, &*elf.notes[0].data),
            ("Owner", 7, &b"data!"[..])
        );
    }
    assert!(matches!(Elf::read(Cursor::new("#!/bin/sh")), Err(ElfError::NotElf)));
}

#[test]
fn a_real_program_is_read_from_a_few_kilobytes() {
    struct Counting(std::fs::File, usize);
    impl Read for Counting {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.0.read(buffer).inspect(|count| self.1 += count)
        }
    }
    impl Seek for Counting {
        fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
            self.0.seek(to)
        }
    }
    let mut this_test = Counting(std::fs::File::open("/proc/self/exe").unwrap(), 0);
    let elf = Elf::read(&mut this_test).unwrap();
    assert!(
        elf.interpreter.is_some() && elf.needed.contains(&"libc.so.6".into()) && elf.kernel_abi().is_some()
    );
    assert!(this_test.1 < 16 << 10, "read {} bytes", this_test.1);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn damage_gives_an_error_or_bounded_facts(
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![Just(0xff), any::<u8>()]), 1..12),
    ) {
        for mut bytes in [sample(fake::Machine::I386), sample(fake::Machine::X86_64)] {
            changes.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
            if let Ok(elf) = Elf::read(Cursor::new(&bytes)) {
                prop_assert!(elf.needed.iter().all(|name| name.chars().count() < bytes.len()));
                prop_assert!(elf.notes.iter().all(|note| note.data.len() < bytes.len()));
            }
        }
    }
}
