//! Operations that need an idle GPU. One routine, in `runner`, runs them all. The reset is in `repair`.

mod mig_layout;
mod operation;
mod runner;

pub use mig_layout::{Repartition, layout_of};
pub use operation::{LockedGpu, Operation};
pub use runner::run;
