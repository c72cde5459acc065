//! Which cgroup may open which device.
//!
//! One BPF program, attached to a root cgroup beside any others, judges each `open` of a guarded
//! device below that root. It goes down from the root to the caller's cgroup:
//!
//! - A cgroup that was given [grants](Rules::grant) is a level. If it lacks the device, the answer is no.
//! - At an [exempt](Rules::set_exempt) cgroup the answer is yes, whatever lies below.
//! - At the end, the answer is yes if there was a level on the way.
//!
//! So a cgroup inherits from those above it, and can only narrow. Other devices, `mknod`, open
//! descriptors and processes outside the root are not affected.
//!
//! The cgroup keeps the program alive, and the program its maps. Nothing is pinned: the rules outlive
//! the process, and any other finds them by asking the cgroup. This takes Linux 6.1, cgroup v2 (alone
//! or hybrid) and root's capabilities in the first user namespace. A read-only mount of the
//! hierarchy will do, from any cgroup namespace.
//!
//! ```no_run
//! use device_cgroup::{Device, Guard, Hierarchy, Kind, Mode, Policy, Rules};
//!
//! let jobs = Hierarchy::find("/")?.root().join("jobs");
//! let gpus = Guard::Major { kind: Kind::Character, major: 195, except: vec![254, 255] };
//! let rules = Rules::install(&jobs, &Policy { mode: Mode::Enforce, guards: vec![gpus] })?;
//! rules.grant(&jobs.join("training"), &[Device::character(195, 0)])?;
//! # Ok::<(), device_cgroup::Error>(())
//! ```

mod attachment;
mod cgroup;
mod device;
mod error;
mod hierarchy;
mod keys;
mod limits;
mod policy;
mod program;
mod rules;
mod sys;

pub use cgroup::{Cgroup, CgroupId};
pub use device::{Device, InvalidDevice, Kind};
pub use error::{Error, Unavailable};
pub use hierarchy::Hierarchy;
pub use keys::Violation;
pub use limits::{MAX_DEPTH, MAX_ENTRIES, MAX_GUARDS, MAX_ROOT_DEPTH, MAX_VIOLATIONS};
pub use policy::{Guard, Mode, Policy};
pub use rules::{Level, Rules};
