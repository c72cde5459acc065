use std::ffi::CStr;

use super::{BYTE_ORDER, Cache, Damaged, EXTENSION_MAGIC, HWCAPS_TAG, Library};
use super::{MAX_BYTES, NEW_ENTRY_BYTES, NEW_HEADER_BYTES, NEW_MAGIC};

const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER_BYTES: usize = 16;
const OLD_ENTRY_BYTES: usize = 12;
const MAX_STRING_BYTES: usize = 4096;
const TRUNCATED: Damaged = Damaged("an offset lies outside the file");

impl<'a> Cache<'a> {
    /// Reads a cache in any format. Of a combined file the new half is used, as the loader does.
    pub fn parse(file: &'a [u8]) -> Result<Self, Damaged> {
        let mut strings = Strings { budget: 2 * MAX_BYTES };
        if file.starts_with(NEW_MAGIC) {
            return parse_new(file, 0, &mut strings);
        }
        if !file.starts_with(OLD_MAGIC) {
            return Err(Damaged("unknown format"));
        }
        let end = OLD_HEADER_BYTES + offset(file, 12)? * OLD_ENTRY_BYTES;
        let entries = file.get(OLD_HEADER_BYTES..end).ok_or(TRUNCATED)?;
        // The padding depends on the word size of the ldconfig that wrote the file.
        let is_new_half = |start: &usize| file.get(*start..).is_some_and(|rest| rest.starts_with(NEW_MAGIC));
        if let Some(start) = [end, end.next_multiple_of(8)].into_iter().find(is_new_half) {
            return parse_new(file, start, &mut strings);
        }
        let libraries =
            entries.chunks_exact(OLD_ENTRY_BYTES).map(|entry| strings.library(&file[end..], entry));
        Ok(Self { libraries: libraries.collect::<Result<_, _>>()?, hwcaps: Vec::new() })
    }
}

fn parse_new<'a>(file: &'a [u8], start: usize, strings: &mut Strings) -> Result<Cache<'a>, Damaged> {
    let cache = &file[start..];
    let end = NEW_HEADER_BYTES + offset(cache, 20)? * NEW_ENTRY_BYTES;
    let entries = cache.get(NEW_HEADER_BYTES..end).ok_or(TRUNCATED)?;
    if ![0, BYTE_ORDER].contains(&(cache[28] & 3)) {
        return Err(Damaged("foreign byte order"));
    }
    let libraries = entries.chunks_exact(NEW_ENTRY_BYTES).map(|entry| {
        let hwcap = u64::from_ne_bytes(*entry.last_chunk().ok_or(TRUNCATED)?);
        Ok(Library { os_version: word(entry, 12)?, hwcap, ..strings.library(cache, entry)? })
    });
    let libraries = libraries.collect::<Result<_, _>>()?;
    // A loader that finds the extensions damaged still uses the entries.
    let hwcaps = parse_hwcaps(file, cache, strings).unwrap_or_default();
    Ok(Cache { libraries, hwcaps })
}

fn parse_hwcaps<'a>(file: &[u8], cache: &'a [u8], strings: &mut Strings) -> Result<Vec<&'a [u8]>, Damaged> {
    let directory = offset(cache, 32)?;
    if directory == 0 || word(file, directory)? != EXTENSION_MAGIC {
        return Ok(Vec::new());
    }
    for section in (0..offset(file, directory + 4)?).map(|index| directory + 8 + index * 16) {
        if word(file, section)? == HWCAPS_TAG {
            let (start, size) = (offset(file, section + 8)?, offset(file, section + 12)?);
            let names = file.get(start..start + size).ok_or(TRUNCATED)?.chunks_exact(4);
            return names.map(|name| strings.at(cache, offset(name, 0)?)).collect();
        }
    }
    Ok(Vec::new())
}

/// Limits the total size of the strings read. Entries may share strings, so a small file could expand to
/// gigabytes.
struct Strings {
    budget: u64,
}

impl Strings {
    fn at<'a>(&mut self, table: &'a [u8], start: usize) -> Result<&'a [u8], Damaged> {
        let rest = table.get(start..).ok_or(TRUNCATED)?;
        let string = CStr::from_bytes_until_nul(&rest[..rest.len().min(MAX_STRING_BYTES)])
            .map_err(|_| Damaged("a string has no end"))?
            .to_bytes();
        self.budget =
            self.budget.checked_sub(string.len() as u64 + 1).ok_or(Damaged("its strings are too long"))?;
        Ok(string)
    }

    /// The three fields that start an entry in both formats.
    fn library<'a>(&mut self, table: &'a [u8], entry: &[u8]) -> Result<Library<'a>, Damaged> {
        let (name, path) = (self.at(table, offset(entry, 4)?)?, self.at(table, offset(entry, 8)?)?);
        Ok(Library { name, path, flags: word(entry, 0)?, os_version: 0, hwcap: 0 })
    }
}

fn word(bytes: &[u8], at: usize) -> Result<u32, Damaged> {
    Ok(u32::from_ne_bytes(*bytes.get(at..).and_then(<[u8]>::first_chunk).ok_or(TRUNCATED)?))
}

fn offset(bytes: &[u8], at: usize) -> Result<usize, Damaged> {
    Ok(word(bytes, at)? as usize)
}
