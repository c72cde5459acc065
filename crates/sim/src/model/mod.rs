//! The simulated hardware and kernel. The driver's files compile this too, so it uses only `std`.

mod event;
pub mod events;
pub mod fabric;
pub mod fabric_manager;
pub mod identity;
pub mod imex;
pub mod mig;
pub mod pci;
mod pci_tree;
pub mod power;
pub mod profile;
pub mod reset;
pub mod shapes;
pub mod sharing;
pub mod state;
mod state_file;
pub mod storage;
pub mod tree;
mod uuid;
