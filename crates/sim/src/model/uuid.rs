//! The text form of a UUID.

/// 128 bits, in the five groups of a UUID.
pub fn uuid_of(bits: [u64; 2]) -> String {
    let hex = format!("{:016x}{:016x}", bits[0], bits[1]);
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
