//! [Container Device Interface] specs, up to version 1.1.0.
//!
//! A runtime drops a whole spec file for one mistake, and says so only in its own log. So
//! [`SpecDir`] validates a spec before it writes it, and [`Spec::new`] declares the lowest version
//! that fits, which the oldest runtimes can read.
//!
//! ```
//! use cdi::{ContainerEdits, Device, Format, Spec, SpecDir, Version};
//!
//! let edits = ContainerEdits { env: vec!["COLOUR=red".into()], ..Default::default() };
//! let spec = Spec::new("example.com/lamp", ContainerEdits::default(), vec![Device::new("red", edits)]);
//! assert_eq!(spec.cdi_version, Version::V0_3_0);
//!
//! # let directory = tempfile::tempdir()?;
//! let specs = SpecDir::new(directory.path(), Format::Json);
//! let path = specs.write(&cdi::transient_name(&spec.kind, "hall"), &spec)?;
//! assert!(path.ends_with("example.com-lamp_hall.json"));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [Container Device Interface]: https://github.com/cncf-tags/container-device-interface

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
