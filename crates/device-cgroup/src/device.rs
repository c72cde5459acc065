//! A device as the kernel names it.

use std::fmt;
use std::str::FromStr;

/// The two kinds of device node, with the numbers that the kernel gives a BPF program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// `b`
    Block = 1,
    /// `c`
    Character = 2,
}

/// A device, written as `c:195:0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Device {
    /// Block or character.
    pub kind: Kind,
    /// The major number.
    pub major: u32,
    /// The minor number.
    pub minor: u32,
}

impl Device {
    /// A character device.
    pub const fn character(major: u32, minor: u32) -> Self {
        Self { kind: Kind::Character, major, minor }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            Kind::Block => 'b',
            Kind::Character => 'c',
        };
        write!(out, "{kind}:{}:{}", self.major, self.minor)
    }
}

/// Text that names no [`Device`].
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a device: write c:MAJOR:MINOR or b:MAJOR:MINOR")]
pub struct InvalidDevice(String);

impl FromStr for Device {
    type Err = InvalidDevice;

    fn from_str(text: &str) -> Result<Self, InvalidDevice> {
        let parse = || {
            let (kind, numbers) = match text.split_once(':')? {
                ("b", numbers) => (Kind::Block, numbers),
                ("c", numbers) => (Kind::Character, numbers),
                _ => return None,
            };
            let (major, minor) = numbers.split_once(':')?;
            Some(Self { kind, major: major.parse().ok()?, minor: minor.parse().ok()? })
        };
        parse().ok_or_else(|| InvalidDevice(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_kind_and_two_numbers_name_a_device() {
        for text in ["c:195:0", "b:8:4294967295"] {
            assert_eq!(text.parse::<Device>().unwrap().to_string(), text);
        }
        for text in ["", "c", "c:195", "c:195:", "c:195:*", "c:1:2:3", "p:1:2", "c:-1:0", "c:1:4294967296"] {
            assert!(text.parse::<Device>().is_err(), "{text}");
        }
    }
}
