//! Which devices need a grant, and what happens without one.

use crate::{Device, Kind};

/// What holds for a whole root. It is compiled into the program, so it changes in one step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    /// What happens to an `open` without a grant.
    pub mode: Mode,
    /// A device needs a grant if any of these covers it.
    pub guards: Vec<Guard>,
}

/// Both modes record a [`Violation`](crate::Violation).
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
    /// A driver's devices, those that appear later included.
    Major {
        /// Block or character.
        kind: Kind,
        /// The driver's number.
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
