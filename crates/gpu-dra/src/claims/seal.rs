//! A checksum over the bytes that are stored, so that damage which still parses is noticed too.
//!
//! It counts only as the first field. A release that does not know it writes it back further on,
//! where it is out of date, and is ignored.

pub const FIELD: &str = "checksum";
const OPENING: &[u8] = b"{\"checksum\":\"";
const DIGITS: usize = 16;

/// A hash that is the same in every release. It is a guard against accidents only.
pub fn fnv1a(bytes: &[u8]) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step)
}

pub fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}", fnv1a(bytes))
}

/// `object` is a JSON object with at least one field.
pub fn seal(object: &[u8]) -> Vec<u8> {
    let rest = [b"\",", object.get(1..).unwrap_or_default()].concat();
    [OPENING, checksum(&rest).as_bytes(), &rest].concat()
}

pub fn is_broken(bytes: &[u8]) -> bool {
    let is_right = |sealed: &[u8]| {
        sealed
            .split_at_checked(DIGITS)
            .is_some_and(|(sum, rest)| sum == checksum(rest.trim_ascii_end()).as_bytes())
    };
    bytes.strip_prefix(OPENING).is_some_and(|sealed| !is_right(sealed))
}
