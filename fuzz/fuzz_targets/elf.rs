//! No file may make the ELF reader panic, hang or allocate much.

#![no_main]

use driver_volume::elf::Elf;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Ok(elf) = Elf::read(std::io::Cursor::new(file)) {
        elf.kernel_abi();
        assert!(elf.notes.iter().all(|note| note.data.len() < file.len()));
    }
});
