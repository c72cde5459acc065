#![doc = include_str!("../README.md")]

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
