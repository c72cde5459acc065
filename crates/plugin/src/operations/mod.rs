//! Operations that need an idle GPU, such as repartitioning. `runner` runs each of them in the same steps.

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
