//! Which devices need a grant, and what happens without one.

use crate::{Device, Kind};

/// The settings for all cgroups below a root. They are compiled into the program, so a change is atomic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// What happens to an `open` without a grant.
    pub mode: Mode,
    /// A device needs a grant if any of these covers it.
    pub guards: Vec<Guard>,
}

/// What happens to an `open` without a grant. Both modes record a [`Violation`](crate::Violation).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The `open` goes ahead.
    Audit,
    /// The `open` fails with `EPERM`.
    Enforce,
}

/// Devices that need a grant.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Guard {
    /// One device.
    Device(Device),
    /// Every device with this major number, including devices that appear later.
    Major {
        /// Block or character.
        kind: Kind,
        /// The major number.
        major: u32,
        /// Minors that this guard leaves out.
        except: Vec<u32>,
    },
}

impl Policy {
    /// What counts towards [`MAX_GUARDS`](crate::MAX_GUARDS).
    pub(crate) fn size(&self) -> usize {
        let size = |guard: &Guard| match guard {
            Guard::Device(_) => 1,
            Guard::Major { except, .. } => 1 + except.len(),
        };
        self.guards.iter().map(size).sum()
    }
}
