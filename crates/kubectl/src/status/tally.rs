//! Counts GPUs by their state.

use std::collections::BTreeMap;

use serde::Serialize;

use super::gpus::{Gpu, State};

/// All counts but `idle`, which is a part of `held`, add up to `total`.
#[derive(Default, Serialize)]
pub struct Tally<'a> {
    pub name: &'a str,
    pub total: usize,
    pub free: usize,
    /// Whole or in part.
    pub held: usize,
    /// `None` for a tenant, who can't see other tenants' claims.
    pub idle: Option<usize>,
    pub unhealthy: usize,
    /// With the excluded GPUs.
    pub maintenance: usize,
    pub unavailable: usize,
}

pub fn by<'a>(gpus: &[Gpu<'a>], knows_idle: bool, key: impl Fn(&Gpu<'a>) -> &'a str) -> Vec<Tally<'a>> {
    let mut tallies = BTreeMap::new();
    for gpu in gpus {
        let name = key(gpu);
        let tally =
            tallies.entry(name).or_insert(Tally { name, idle: knows_idle.then_some(0), ..Tally::default() });
        tally.total += 1;
        *match gpu.state {
            State::Free => &mut tally.free,
            State::PartlyHeld | State::Held => &mut tally.held,
            State::Unhealthy => &mut tally.unhealthy,
            State::Maintenance | State::Excluded => &mut tally.maintenance,
            State::Unavailable => &mut tally.unavailable,
        } += 1;
        let is_idle = gpu.idle && [State::PartlyHeld, State::Held].contains(&gpu.state);
        tally.idle.iter_mut().for_each(|idle| *idle += usize::from(is_idle));
    }
    tallies.into_values().collect()
}
