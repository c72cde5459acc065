//! Decides whether a device may join an allocation. Each of the scheduler's rules can be switched off.

use std::borrow::Cow;
use std::ptr;

use super::matching::{Candidate, Matches};
use crate::selector::{Property, Section, qualified};
use crate::status::counters::{Counters, amount};
use crate::status::device::Usage;
use crate::status::request::Constraint;

/// The rules that apply.
#[derive(Clone, Copy)]
pub struct Rules {
    pub other_claims: bool,
    pub taints: bool,
    /// A partition needs its particular slots to be free, and not just enough slots.
    pub placements: bool,
    pub constraints: bool,
    pub one_node: bool,
}

impl Rules {
    pub const ALL: Self =
        Self { other_claims: true, taints: true, placements: true, constraints: true, one_node: true };
}

#[derive(Clone, Copy)]
pub struct Pick<'a> {
    pub request: &'a Matches<'a>,
    pub candidate: &'a Candidate<'a>,
}

/// A partial allocation.
pub struct Draft<'a> {
    pub rules: Rules,
    pub constraints: &'a [Constraint],
    pub picks: Vec<Pick<'a>>,
}

impl<'a> Draft<'a> {
    pub fn allows(&self, pick: Pick<'a>) -> bool {
        let is_barred =
            self.rules.taints && pick.request.blocking_taints(pick.candidate.device).next().is_some();
        !is_barred && self.is_free(pick) && self.meets_constraints(pick) && self.has_counters(pick)
    }

    fn is_free(&self, pick: Pick) -> bool {
        let Candidate { device, share, .. } = pick.candidate;
        let minds_others = self.rules.other_claims && !pick.request.alternative.admin_access;
        let earlier = || self.picks.iter().filter(|other| ptr::eq(other.candidate.device, *device));
        if minds_others && device.usage == Usage::Exclusive {
            return false;
        }
        let Some(shares) = &device.shares else { return earlier().next().is_none() };
        share.iter().all(|(name, wanted)| {
            let left = if minds_others { shares.left[name] } else { amount(&shares.capacity[name].value.0) };
            earlier().fold(*wanted, |sum, other| sum.saturating_add(other.candidate.share[name])) <= left
        })
    }

    fn has_counters(&self, pick: Pick) -> bool {
        let Candidate { pool, device, .. } = pick.candidate;
        let is_counted = |pick: Pick, earlier: &[Pick]| {
            let device = pick.candidate.device;
            pick.request.alternative.admin_access
                || self.rules.other_claims && device.usage == Usage::Shared
                || earlier.iter().any(|other| ptr::eq(other.candidate.device, device))
        };
        let covers = if self.rules.placements { Counters::covers } else { Counters::covers_if_rearranged };
        is_counted(pick, &self.picks)
            || device.consumes.iter().all(|(name, needed)| {
                let Some(set) = pool.counter_sets.get(&**name) else { return false };
                let mut left = Cow::Borrowed(if self.rules.other_claims { &set.left } else { &set.total });
                for (at, other) in self.picks.iter().enumerate() {
                    if ptr::eq(other.candidate.pool, *pool) && !is_counted(*other, &self.picks[..at]) {
                        let taken = other.candidate.device.consumes.iter().filter(|(its, _)| its == name);
                        taken.for_each(|(_, taken)| left.to_mut().take(taken));
                    }
                }
                covers(&left, needed)
            })
    }

    fn meets_constraints(&self, pick: Pick<'a>) -> bool {
        let mut constraints =
            self.constraints.iter().filter(|it| self.rules.constraints && pick.is_under(it));
        constraints.all(|constraint| {
            let value = pick.attribute(&constraint.attribute);
            let mut earlier = self.picks.iter().filter(|other| other.is_under(constraint));
            value.is_some()
                && earlier
                    .all(|other| (other.attribute(&constraint.attribute) != value) == constraint.is_distinct)
        })
    }
}

impl<'a> Pick<'a> {
    fn is_under(self, constraint: &Constraint) -> bool {
        let name = &self.request.alternative.spec.name;
        constraint.requests.is_empty() || constraint.requests.iter().any(|named| api::reaches(named, name))
    }

    fn attribute(self, key: &str) -> Option<&'a Property> {
        let device = &self.candidate.device.constrainable;
        device.get(Section::Attributes, qualified(&device.driver, key))
    }
}
