//! Whatever cache is accepted takes an entry as the hook adds one, and is written back with nothing lost.

#![no_main]

use driver_volume::elf::Machine;
use driver_volume::ld_cache::{Cache, Library};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Ok(mut cache) = Cache::parse(file) {
        let ours = Library::new("libcuda.so.1", "/usr/local/nvidia/lib64/libcuda.so.1", Machine::X86_64);
        let others = |cache: &Cache<'_>| cache.libraries().iter().filter(|entry| **entry != ours).count();
        let before = others(&cache);
        cache.prefer(ours);
        assert_eq!(others(&cache), before);
        assert_eq!(Cache::parse(&cache.to_bytes()).as_ref(), Ok(&cache));
    }
});
