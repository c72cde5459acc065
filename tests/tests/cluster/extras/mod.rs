//! The chart with its optional parts on. These tests share one installation.

mod admission;
mod alerts;
mod mps;
mod placement;
mod prometheus;
mod time_slicing;

use e2e::{Cluster, SIMULATED};

/// Under enforcement, which must leave the MPS pod alone.
fn flags() -> String {
    format!(
        "{SIMULATED} --set simulation.gpus=4,simulation.nvlink=pairs,mps.enabled=true,imex.enabled=true \
         --set enforcement.mode=enforce"
    )
}

fn cluster() -> Cluster {
    Cluster::with(&flags())
}
