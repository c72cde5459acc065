//! Operations that need an idle GPU. One routine runs them all, in `runner`.

mod mig_layout;
mod operation;
mod runner;

use std::sync::Arc;

use crate::settings::Settings;

pub use mig_layout::layout_of;
pub use operation::Operation;
pub use runner::run;

pub fn all(settings: &Settings) -> Vec<Arc<dyn Operation>> {
    vec![Arc::new(mig_layout::Repartition(settings.mig_layout.clone()))]
}
