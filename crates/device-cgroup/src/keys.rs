//! The key layouts of the two BPF maps, which are used as sets. Other releases on the node read the same
//! maps, so a new layout needs a new map name.

use crate::{CgroupId, Device, Kind};

pub(crate) const ENTRIES_MAP: &str = "gpu_dra_rules1";
pub(crate) const VIOLATIONS_MAP: &str = "gpu_dra_opens1";

pub(crate) const ENTRY_SIZE: usize = 20;
pub(crate) const VIOLATION_SIZE: usize = 56;

// Byte offsets in a key. A violation's key starts with the key of the grant that was missing.
pub(crate) const CGROUP: u8 = 0;
/// A device's [`Kind`], or [`LEVEL_TAG`] or [`EXEMPT_TAG`].
pub(crate) const TAG: u8 = 8;
pub(crate) const MAJOR: u8 = 12;
pub(crate) const MINOR: u8 = 16;
pub(crate) const DENIED: u8 = 20;
pub(crate) const LINEAGE: u8 = 24;
pub(crate) const LINEAGE_LENGTH: u8 = 4;

pub(crate) const LEVEL_TAG: u32 = 3;
pub(crate) const EXEMPT_TAG: u32 = 4;

/// One fact about a cgroup. Each has its own key, so that writers need no lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Grant(Device),
    /// The cgroup may open only the devices that it is granted.
    Level,
    Exempt,
}

impl Entry {
    pub(crate) fn key(self, cgroup: CgroupId) -> [u8; ENTRY_SIZE] {
        let (tag, major, minor) = match self {
            Self::Grant(device) => (device.kind as u32, device.major, device.minor),
            Self::Level => (LEVEL_TAG, 0, 0),
            Self::Exempt => (EXEMPT_TAG, 0, 0),
        };
        let mut key = [0; ENTRY_SIZE];
        let mut put = |offset: u8, bytes: &[u8]| key[offset.into()..][..bytes.len()].copy_from_slice(bytes);
        put(CGROUP, &cgroup.0.to_ne_bytes());
        put(TAG, &tag.to_ne_bytes());
        put(MAJOR, &major.to_ne_bytes());
        put(MINOR, &minor.to_ne_bytes());
        key
    }

    /// `None` for a tag that only a later release knows.
    pub(crate) fn parse(key: &[u8]) -> Option<(CgroupId, Self)> {
        let (major, minor) = (number(key, MAJOR)?, number(key, MINOR)?);
        let entry = match number(key, TAG)? {
            LEVEL_TAG => Self::Level,
            EXEMPT_TAG => Self::Exempt,
            tag => {
                let kind = [Kind::Block, Kind::Character].into_iter().find(|kind| *kind as u32 == tag)?;
                Self::Grant(Device { kind, major, minor })
            }
        };
        Some((id(key, CGROUP)?, entry))
    }
}

/// A cgroup has tried, once or more, to open a guarded device without a grant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Violation {
    /// The cgroup of the process.
    pub cgroup: CgroupId,
    /// Up to four cgroups on the path from below the root to the process. A denied process often exits, and
    /// its cgroup is then deleted. These ancestors still identify the pod.
    pub lineage: Vec<CgroupId>,
    /// The device that the process tried to open.
    pub device: Device,
    /// False in [`Mode::Audit`](crate::Mode::Audit).
    pub denied: bool,
}

impl Violation {
    pub(crate) fn parse(key: &[u8]) -> Option<Self> {
        let (cgroup, Entry::Grant(device)) = Entry::parse(key)? else { return None };
        let lineage =
            (0..LINEAGE_LENGTH).map_while(|step| id(key, LINEAGE + 8 * step).filter(|id| id.0 != 0));
        Some(Self { cgroup, lineage: lineage.collect(), device, denied: number(key, DENIED)? != 0 })
    }
}

fn number(key: &[u8], offset: u8) -> Option<u32> {
    Some(u32::from_ne_bytes(*key.get(offset.into()..)?.first_chunk()?))
}

fn id(key: &[u8], offset: u8) -> Option<CgroupId> {
    Some(CgroupId(u64::from_ne_bytes(*key.get(offset.into()..)?.first_chunk()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn the_keys_in_installed_rules_keep_their_meaning() {
        let released = [
            (Entry::Grant(Device::character(195, 258)), [2, 0, 0, 0, 195, 0, 0, 0, 2, 1, 0, 0]),
            (Entry::Level, [3, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
            (Entry::Exempt, [4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        ];
        for (entry, rest) in released {
            let key = [&[7, 0, 0, 0, 0, 0, 0, 0][..], &rest].concat();
            assert_eq!(entry.key(CgroupId(7)), key[..]);
            assert_eq!(Entry::parse(&key), Some((CgroupId(7), entry)));
        }
    }
}
