#![doc = include_str!("../README.md")]

mod directory;
mod format;
mod model;
mod name;
mod transform;
mod validate;
mod version;

pub use directory::{FileError, SpecDir};
pub use format::{Format, MAX_SPEC_BYTES, ParseError};
pub use model::{
    ContainerEdits, Device, DeviceNode, Hook, HookName, IntelRdt, Mount, NetDevice, NodeType, Spec,
};
pub use name::{qualified_name, spec_name, transient_name};
pub use transform::{RootTransform, Side};
pub use validate::Invalid;
pub use version::Version;
