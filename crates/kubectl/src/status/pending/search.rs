//! Searches for an allocation as the scheduler does, by backtracking.

use std::collections::BTreeSet;

use super::matching::Matches;
use super::rules::{Draft, Pick, Rules};
use crate::status::request::Constraint;

/// The search is exponential at worst, so it may try only `BASE_STEPS` devices, plus `STEPS_PER_MATCH` for each match.
const BASE_STEPS: usize = 200_000;
const STEPS_PER_MATCH: usize = 50;
/// Kubernetes' limit.
const MAX_DEVICES_PER_CLAIM: usize = 32;

/// The search ran out of steps.
pub struct TooHard;

struct Search<'a> {
    draft: Draft<'a>,
    /// The node being tried. `None` allows devices from every node.
    node: Option<&'a str>,
    steps_left: usize,
}

/// Returns the first allocation that satisfies these requests, each of which is a list of alternatives.
pub fn allocate<'a>(
    requests: &'a [Vec<Matches<'a>>],
    constraints: &'a [Constraint],
    rules: Rules,
) -> Result<Option<Vec<Pick<'a>>>, TooHard> {
    let alternatives = || requests.iter().flatten();
    let mut nodes: BTreeSet<_> =
        alternatives().flat_map(|matches| matches.by_node.keys().copied().map(Some)).collect();
    if nodes.is_empty() || !rules.one_node {
        nodes = [None].into();
    }
    let steps_left = BASE_STEPS + STEPS_PER_MATCH * alternatives().flat_map(Matches::all).count();
    let mut search =
        Search { draft: Draft { rules, constraints, picks: Vec::new() }, node: None, steps_left };
    for node in nodes {
        search.node = node;
        if search.satisfy_each(requests)? && search.satisfy(requests)? {
            return Ok(Some(search.draft.picks));
        }
    }
    Ok(None)
}

impl<'a> Search<'a> {
    /// Tries each request alone first. One that can't fit would otherwise fail again for every choice of the earlier
    /// ones.
    fn satisfy_each(&mut self, requests: &'a [Vec<Matches<'a>>]) -> Result<bool, TooHard> {
        for request in requests.chunks(1) {
            if !self.satisfy(request)? {
                return Ok(false);
            }
            self.draft.picks.clear();
        }
        Ok(true)
    }

    fn satisfy(&mut self, requests: &'a [Vec<Matches<'a>>]) -> Result<bool, TooHard> {
        let Some((alternatives, later)) = requests.split_first() else { return Ok(true) };
        for request in alternatives {
            let spec = &request.alternative.spec;
            let count = match spec.allocation_mode.as_deref() {
                Some("All") => self.picks_for(request).take(MAX_DEVICES_PER_CLAIM + 1).count().max(1),
                _ => usize::try_from(spec.count.unwrap_or(1)).unwrap_or(usize::MAX),
            };
            if count <= MAX_DEVICES_PER_CLAIM - self.draft.picks.len()
                && self.choose(self.picks_for(request), count, later)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn picks_for(&self, request: &'a Matches<'a>) -> impl Iterator<Item = Pick<'a>> + Clone + use<'a> {
        let on_nodes = match self.node {
            Some(node) => request.by_node.range(node..=node),
            None => request.by_node.range::<&str, _>(..),
        };
        let candidates = on_nodes.flat_map(|(_, candidates)| candidates).chain(&request.anywhere);
        candidates.map(move |candidate| Pick { request, candidate })
    }

    /// Picks `count` of the `options`, and then satisfies the `later` requests.
    fn choose(
        &mut self,
        mut options: impl Iterator<Item = Pick<'a>> + Clone,
        count: usize,
        later: &'a [Vec<Matches<'a>>],
    ) -> Result<bool, TooHard> {
        if count == 0 {
            return self.satisfy(later);
        }
        while let Some(pick) = self.next_allowed(&mut options)? {
            if !self.has_enough(options.clone(), count - 1)? {
                break;
            }
            self.draft.picks.push(pick);
            if self.choose(options.clone(), count - 1, later)? {
                return Ok(true);
            }
            self.draft.picks.pop();
        }
        Ok(false)
    }

    fn has_enough(
        &mut self,
        mut options: impl Iterator<Item = Pick<'a>>,
        count: usize,
    ) -> Result<bool, TooHard> {
        (0..count).try_fold(true, |so_far, _| Ok(so_far && self.next_allowed(&mut options)?.is_some()))
    }

    fn next_allowed(
        &mut self,
        options: &mut impl Iterator<Item = Pick<'a>>,
    ) -> Result<Option<Pick<'a>>, TooHard> {
        for pick in options {
            self.steps_left = self.steps_left.checked_sub(1).ok_or(TooHard)?;
            if self.draft.allows(pick) {
                return Ok(Some(pick));
            }
        }
        Ok(None)
    }
}
