//! Finds an NVIDIA driver under any root, and copies its user space into one *library volume*.
//!
//! A container that mounts the volume at [`MOUNT_POINT`] has the driver's libraries, programs,
//! firmware and loader files, whatever the host's layout was. The volume never changes once built,
//! so running containers outlive a driver upgrade.
//!
//! ```no_run
//! use driver_volume::{Search, Store};
//!
//! let driver = Search::new("/run/nvidia/driver").find()?;
//! for missing in driver.missing() {
//!     eprintln!("warning: {missing}");
//! }
//! let volume = Store::open("/var/lib/gpu-dra/volumes")?.build(&driver)?;
//! println!("driver {} is in {}", driver.version(), volume.path().display());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Root`], [`elf`] and [`ld_cache`] read files that may be hostile: they bound every size and
//! never leave the root. [`ImageConfig`] serves engines that can't run a hook.

pub mod elf;
mod find;
mod image;
pub mod ld_cache;
mod manifest;
mod paths;
mod root;
mod stamp;
mod store;
mod version;

pub use find::{Driver, Missing, NotFound, Rejection, Search, Unsupported};
pub use image::{ImageConfig, ImageError, MAX_IMAGE_CONFIG_BYTES};
pub use manifest::{Item, Manifest};
pub use paths::{COMPAT_DIRECTORY, MOUNT_POINT};
pub use root::{Entry, Root};
pub use stamp::Stamp;
pub use store::{Store, StoreError, Volume, allow_execution, install_program, share_with_containers};
pub use version::DriverVersion;
