//! Installs the rules at a root cgroup, and grants devices to the cgroups below it.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Component;

use crate::attachment::{Attached, OpenCgroup};
use crate::keys::{ENTRIES_MAP, ENTRY_SIZE, Entry, VIOLATION_SIZE, VIOLATIONS_MAP};
use crate::limits::{MAX_DEPTH, MAX_ENTRIES, MAX_VIOLATIONS};
use crate::program::{self, Maps};
use crate::sys::Set;
use crate::{Cgroup, CgroupId, Device, Error, Mode, Policy, Violation};

/// A handle on the rules in the kernel. Dropping it changes nothing.
///
/// Any number of processes may use the rules at once. A handle stays valid when the policy changes, and has
/// no effect after [`Rules::remove`].
#[derive(Debug)]
pub struct Rules {
    root: Cgroup,
    mode: Mode,
    entries: Set<ENTRY_SIZE>,
    violations: Set<VIOLATION_SIZE>,
}

/// The grants and the exemption of one cgroup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Level {
    /// The cgroup, or `None` if it is not among the root's [descendants](Cgroup::descendants).
    pub cgroup: Option<Cgroup>,
    /// The devices that the cgroup was granted.
    pub devices: BTreeSet<Device>,
    /// Whether the cgroup is exempt.
    pub exempt: bool,
}

impl Rules {
    /// Applies `policy` below `root`. If any process or release has installed rules there, their policy is
    /// replaced atomically, and their grants, exemptions and violations are kept. After an error, nothing has
    /// changed.
    pub fn install(root: &Cgroup, policy: &Policy) -> Result<Self, Error> {
        let opened = OpenCgroup::for_changing(root)?;
        let old = opened.attached()?;
        let rules = match &old {
            Some(old) => Self::open(root, policy.mode, old)?,
            None => {
                Self::create(root, policy.mode).map_err(Error::of_bpf("create the maps for", root.path()))?
            }
        };
        let maps = Maps { entries: rules.entries.descriptor(), violations: rules.violations.descriptor() };
        opened.attach(policy.mode, &program::compile(policy, root.id()?, maps)?, old.as_ref())?;
        Ok(rules)
    }

    /// The rules that were installed at `root`.
    pub fn find(root: &Cgroup) -> Result<Option<Self>, Error> {
        let Some(attached) = OpenCgroup::for_reading(root)?.attached()? else { return Ok(None) };
        let mode = attached.mode.ok_or_else(|| Error::UnknownFormat(root.path().into()))?;
        Self::open(root, mode, &attached).map(Some)
    }

    /// The nearest rules above `cgroup`.
    pub fn governing(cgroup: &Cgroup) -> Result<Option<Self>, Error> {
        cgroup.ancestors().find_map(|root| Self::find(&root).transpose()).transpose()
    }

    /// Removes any release's rules from `root`, with all their grants. Returns whether there were any.
    pub fn remove(root: &Cgroup) -> Result<bool, Error> {
        let opened = OpenCgroup::for_changing(root)?;
        Ok(opened.attached()?.map(|attached| opened.detach(&attached)).transpose()?.is_some())
    }

    /// Where the rules are attached.
    pub fn root(&self) -> &Cgroup {
        &self.root
    }

    /// The mode when this handle was made.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Grants more devices to `cgroup`. This makes the cgroup a level, even if `devices` is empty: it and its
    /// descendants can open no guarded device that it was not granted. After an error, some of the devices
    /// may be granted.
    pub fn grant(&self, cgroup: &Cgroup, devices: &[Device]) -> Result<(), Error> {
        let id = self.id_in_reach(cgroup)?;
        // Insert the level entry last. Otherwise a device that is both inherited and granted here would be
        // denied for a moment.
        let mut entries = devices.iter().copied().map(Entry::Grant).chain([Entry::Level]);
        entries.try_for_each(|entry| self.insert(id, entry))
    }

    /// Revokes grants. The cgroup stays a level, and open descriptors keep working.
    pub fn revoke(&self, cgroup: &Cgroup, devices: &[Device]) -> Result<(), Error> {
        let id = self.id_in_reach(cgroup)?;
        devices.iter().try_for_each(|device| self.delete(&Entry::Grant(*device).key(id)))
    }

    /// Sets or clears an exemption. An exempt cgroup and its descendants may open every device that the
    /// levels above it allow.
    pub fn set_exempt(&self, cgroup: &Cgroup, exempt: bool) -> Result<(), Error> {
        let id = self.id_in_reach(cgroup)?;
        if exempt { self.insert(id, Entry::Exempt) } else { self.delete(&Entry::Exempt.key(id)) }
    }

    /// Every level and exemption, including those that other processes made.
    pub fn levels(&self) -> Result<BTreeMap<CgroupId, Level>, Error> {
        let keys = self.entries.keys().map_err(self.failed_to("list the grants of"))?;
        // List the cgroups after the keys, so that the listing includes the cgroup of the newest grant.
        let mut existing = self.root.descendants()?;
        let mut levels = BTreeMap::new();
        for (id, entry) in keys.iter().filter_map(|key| Entry::parse(key)) {
            let level = levels
                .entry(id)
                .or_insert_with(|| Level { cgroup: existing.remove(&id), ..Level::default() });
            match entry {
                Entry::Grant(device) => level.devices.extend([device]),
                Entry::Exempt => level.exempt = true,
                Entry::Level => {}
            }
        }
        Ok(levels)
    }

    /// Removes the entries of deleted cgroups, and returns them. This only frees room, because a new cgroup
    /// of the same name has a new ID. Pruning also happens automatically when the map is full.
    pub fn prune(&self) -> Result<BTreeMap<CgroupId, Level>, Error> {
        let mut gone = BTreeMap::new();
        for (id, level) in self.levels()? {
            // A directory listing can miss a live cgroup, so ask the kernel by ID before removing its grants.
            if level.cgroup.is_some() || self.root.has_id(id)? {
                continue;
            }
            let grants = level.devices.iter().copied().map(Entry::Grant);
            grants.chain([Entry::Level, Entry::Exempt]).try_for_each(|entry| self.delete(&entry.key(id)))?;
            gone.insert(id, level);
        }
        Ok(gone)
    }

    /// Removes and returns the violations since the last drain. Each violation goes to only one caller.
    pub fn drain_violations(&self) -> Result<Vec<Violation>, Error> {
        let drain = || -> io::Result<_> {
            let mut drained = Vec::new();
            for key in self.violations.keys()? {
                if self.violations.remove(&key)? {
                    drained.extend(Violation::parse(&key));
                }
            }
            Ok(drained)
        };
        drain().map_err(self.failed_to("read the violations of"))
    }

    fn create(root: &Cgroup, mode: Mode) -> io::Result<Self> {
        let entries = Set::create(ENTRIES_MAP, MAX_ENTRIES)?;
        let violations = Set::create(VIOLATIONS_MAP, MAX_VIOLATIONS)?;
        Ok(Self { root: root.clone(), mode, entries, violations })
    }

    fn open(root: &Cgroup, mode: Mode, attached: &Attached) -> Result<Self, Error> {
        fn set<const N: usize>(root: &Cgroup, ids: &[u32], name: &str) -> Result<Set<N>, Error> {
            let found = ids.iter().find_map(|id| Set::open(*id, name).transpose());
            found
                .ok_or_else(|| Error::UnknownFormat(root.path().into()))?
                .map_err(Error::of_bpf("open the maps of", root.path()))
        }
        let entries = set(root, &attached.maps, ENTRIES_MAP)?;
        let violations = set(root, &attached.maps, VIOLATIONS_MAP)?;
        Ok(Self { root: root.clone(), mode, entries, violations })
    }

    /// The cgroup's ID, or [`Error::OutOfReach`] if the program never checks that cgroup.
    fn id_in_reach(&self, cgroup: &Cgroup) -> Result<CgroupId, Error> {
        let is_in_reach = cgroup.path().strip_prefix(self.root.path()).is_ok_and(|way| {
            way.components().all(|step| matches!(step, Component::Normal(_)))
                && (1..=MAX_DEPTH.into()).contains(&way.components().count())
        });
        if !is_in_reach {
            return Err(Error::OutOfReach { cgroup: cgroup.path().into(), root: self.root.path().into() });
        }
        cgroup.id()
    }

    fn insert(&self, cgroup: CgroupId, entry: Entry) -> Result<(), Error> {
        let insert = || match self.entries.insert(&entry.key(cgroup)) {
            Err(error) if error.raw_os_error() == Some(libc::E2BIG) => Err(Error::Full),
            other => other.map_err(self.failed_to("add to the rules of")),
        };
        match insert() {
            Err(Error::Full) => self.prune().and_then(|_| insert()),
            other => other,
        }
    }

    fn delete(&self, key: &[u8; ENTRY_SIZE]) -> Result<(), Error> {
        self.entries.remove(key).map(drop).map_err(self.failed_to("delete from the rules of"))
    }

    fn failed_to(&self, step: &'static str) -> impl FnOnce(io::Error) -> Error {
        Error::of_bpf(step, self.root.path())
    }
}
