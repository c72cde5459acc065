//! glibc's `ld.so.cache`: reads the old, new and combined formats, and writes the new one.
//!
//! Every loader since glibc 2.2 reads the new format.

mod read;
mod write;

use std::cmp::Ordering;
use std::ffi::c_char;

use crate::elf::Machine;

/// The largest cache that is read: about 150,000 libraries.
pub const MAX_BYTES: u64 = 16 << 20;

const NEW_MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const NEW_HEADER_BYTES: usize = 48;
const NEW_ENTRY_BYTES: usize = 24;
const BYTE_ORDER: u8 = if cfg!(target_endian = "little") { 2 } else { 3 };
const EXTENSION_MAGIC: u32 = 0xEAA4_2174;
const HWCAPS_TAG: u32 = 1;

/// Why bytes are not a cache.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("damaged ld.so.cache: {0}")]
pub struct Damaged(&'static str);

/// One library that the loader can find by name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Library<'a> {
    /// What programs ask for.
    pub name: &'a [u8],
    /// The library's path.
    pub path: &'a [u8],
    /// Its ABI; a loader skips entries of any other.
    pub flags: u32,
    /// The oldest kernel that it runs on, or 0.
    pub os_version: u32,
    /// The CPU features that it needs, or 0.
    pub hwcap: u64,
}

impl<'a> Library<'a> {
    /// An ordinary glibc library.
    pub fn new(name: &'a str, path: &'a str, machine: Machine) -> Self {
        let flags = match machine {
            Machine::X86_64 => 0x0303,
            Machine::I386 => 0x0003,
            Machine::Aarch64 => 0x0a03,
        };
        Self { name: name.as_bytes(), path: path.as_bytes(), flags, os_version: 0, hwcap: 0 }
    }
}

/// A cache, borrowing its strings.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cache<'a> {
    libraries: Vec<Library<'a>>,
    /// The `glibc-hwcaps` directory names that [`Library::hwcap`] can index.
    hwcaps: Vec<&'a [u8]>,
}

impl<'a> Cache<'a> {
    /// The entries, in the loader's order.
    pub fn libraries(&self) -> &[Library<'a>] {
        &self.libraries
    }

    /// Adds a library that the loader will prefer to any other of its name. Nothing else moves.
    pub fn prefer(&mut self, library: Library<'a>) {
        self.libraries.retain(|other| *other != library);
        let place = self.libraries.partition_point(|other| compare_names(other.name, library.name).is_gt());
        self.libraries.insert(place, library);
    }

    /// Drops the entries for which `keep` is false.
    pub fn retain(&mut self, keep: impl FnMut(&Library<'a>) -> bool) {
        self.libraries.retain(keep);
    }
}

/// glibc's order of library names, which the cache must follow in reverse because the loader does a binary
/// search. Runs of digits compare as numbers, and a digit sorts after any other character.
fn compare_names(mut left: &[u8], mut right: &[u8]) -> Ordering {
    fn take_number(name: &mut &[u8]) -> u64 {
        let (digits, rest) = name.split_at(name.iter().take_while(|byte| byte.is_ascii_digit()).count());
        *name = rest;
        digits
            .iter()
            .fold(0, |number: u64, digit| number.saturating_mul(10).saturating_add(u64::from(digit - b'0')))
    }
    loop {
        let (l, r) = (left.first().copied().unwrap_or(0), right.first().copied().unwrap_or(0));
        let order = match (l.is_ascii_digit(), r.is_ascii_digit()) {
            (true, true) => take_number(&mut left).cmp(&take_number(&mut right)),
            (true, false) => Ordering::Greater,
            (false, true) => Ordering::Less,
            (false, false) if l != r || l == 0 => {
                return c_char::from_ne_bytes([l]).cmp(&c_char::from_ne_bytes([r]));
            }
            (false, false) => {
                (left, right) = (&left[1..], &right[1..]);
                Ordering::Equal
            }
        };
        if order.is_ne() {
            return order;
        }
    }
}
