#![doc = include_str!("../README.md")]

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
