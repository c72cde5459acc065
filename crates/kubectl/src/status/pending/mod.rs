//! Explains why a claim is pending, by simulating its allocation with fewer and fewer of the scheduler's rules until it
//! fits.

mod matching;
mod rules;
mod search;

use std::fmt;

use api::cluster::is_about_health;
use serde::Serialize;

use self::matching::Matches;
use self::rules::{Pick, Rules};
use self::search::{TooHard, allocate};
use super::claims::Claims;
use super::cluster::Cluster;
use super::device::describe;
use super::request::{Alternative, Constraint, Request};
use crate::gpu_driver::{DRIVER, DRIVER_NAME};
use output::text::counted;

#[derive(Serialize)]
pub struct Pending<'a> {
    pub namespace: &'a str,
    pub claim: &'a str,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Clone, Serialize)]
pub struct Verdict {
    pub reason: Reason,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Reason {
    MissingClass,
    NoMatch,
    AllTaken,
    Unhealthy,
    Tainted,
    Fragmented,
    Fits,
    CannotTell,
}

/// Explains the pending claims that may be meant for this driver, in the namespaces that are shown.
pub fn explain<'a>(
    claims: &'a Claims,
    cluster: &Cluster,
    is_shown: impl Fn(&str) -> bool,
) -> Vec<Pending<'a>> {
    let mut pending = Vec::new();
    for (request, names) in claims.pending.values() {
        let mut names = names.iter().filter(|[namespace, _]| is_shown(namespace)).peekable();
        if names.peek().is_some()
            && request.requests.iter().flatten().any(|it| may_be_ours(it, claims, cluster))
        {
            let verdict = verdict_for(request, claims, cluster);
            pending.extend(names.map(|[namespace, claim]| Pending {
                namespace,
                claim,
                verdict: verdict.clone(),
            }));
        }
    }
    pending.sort_by_key(|pending| (pending.namespace, pending.claim));
    pending
}

fn may_be_ours(alternative: &Alternative, claims: &Claims, cluster: &Cluster) -> bool {
    let has_ours = |matches: Matches| matches.all().any(|it| it.device.selectable.driver == DRIVER_NAME);
    !claims.has_class(&alternative.spec.device_class_name)
        || claims.selectors_of(&alternative.spec).any(|(source, _)| source.contains(DRIVER_NAME))
        || Matches::of(alternative, claims, cluster).map_or(true, has_ours)
}

fn verdict_for(request: &Request, claims: &Claims, cluster: &Cluster) -> Verdict {
    let mut classes =
        request.requests.iter().flatten().map(|alternative| &alternative.spec.device_class_name);
    if let Some(class) = classes.find(|class| !claims.has_class(class)) {
        return Reason::MissingClass
            .because(format!("there is no device class {class}; create it, or name another"));
    }
    let matches =
        |alternatives| <[_]>::iter(alternatives).map(|it| Matches::of(it, claims, cluster)).collect();
    match request.requests.iter().map(Vec::as_slice).map(matches).collect::<Result<Vec<_>, _>>() {
        Ok(requests) => diagnose(&requests, &request.constraints).unwrap_or_else(|TooHard| {
            Reason::CannotTell.because("there are too many combinations of devices to try")
        }),
        Err(cause) => Reason::CannotTell.because(cause),
    }
}

fn diagnose(requests: &[Vec<Matches>], constraints: &[Constraint]) -> Result<Verdict, TooHard> {
    let fits = |rules| allocate(requests, constraints, rules);
    if let Some(picks) = fits(Rules::ALL)? {
        let place =
            picks.iter().find_map(|pick| pick.candidate.pool.node.as_ref()).map(|node| format!(" on {node}"));
        let place = place.unwrap_or_default();
        return Ok(Reason::Fits.because(format!(
            "its devices are free{place}; no pod uses it, or its pod waits for something else"
        )));
    }
    let healthy = Rules { taints: false, ..Rules::ALL };
    if let Some(verdict) = fits(healthy)?.and_then(|picks| blame_taint(&picks)) {
        return Ok(verdict);
    }
    let empty = Rules { other_claims: false, ..healthy };
    if fits(empty)?.is_none() {
        return Ok(Reason::NoMatch.because(mismatch(requests, constraints, empty)));
    }
    // The devices may be both held and tainted. Then waiting for the other claims will not help.
    if let Ok(None) = fits(Rules { other_claims: false, ..Rules::ALL })
        && let Some(verdict) = fits(empty)?.and_then(|picks| blame_taint(&picks))
    {
        return Ok(verdict);
    }

    let moved = Rules { placements: false, ..Rules::ALL };
    let unconstrained = Rules { constraints: false, ..moved };
    let scattered = [
        (moved, "a GPU has enough free slots, but not in a place that suits the profile"),
        (unconstrained, "a node has enough free devices, but they don't meet the claim's constraints"),
        (Rules { one_node: false, ..unconstrained }, "enough devices are free, but not on one node"),
    ];
    // Don't drop the one-node rule for `allocationMode: All`, which would then mean other devices. A search that is too
    // hard falls through to "all taken", which is still true.
    let takes_all =
        requests.iter().flatten().any(|it| it.alternative.spec.allocation_mode.as_deref() == Some("All"));
    let mut scattered = scattered.into_iter().filter(|(rules, _)| rules.one_node || !takes_all);
    if let Some((_, detail)) = scattered.find(|(rules, _)| matches!(fits(*rules), Ok(Some(_)))) {
        return Ok(Reason::Fragmented.because(detail));
    }
    let lacking =
        requests.chunks(1).find(|request| matches!(allocate(request, constraints, Rules::ALL), Ok(None)));
    let whose = lacking.map_or("its requests".into(), |request| format!("request {}", name(&request[0])));
    Ok(Reason::AllTaken
        .because(format!("other claims hold the devices that match {whose}, or their capacity")))
}

fn blame_taint(picks: &[Pick]) -> Option<Verdict> {
    let (pick, taint) = picks
        .iter()
        .find_map(|pick| Some((pick, pick.request.blocking_taints(pick.candidate.device).next()?)))?;
    let reason = if is_about_health(DRIVER, taint) { Reason::Unhealthy } else { Reason::Tainted };
    let (pool, device) = (pick.candidate.pool_name, &pick.candidate.device.name);
    Some(reason.because(format!("{pool}/{device} would do, but has the taint {}", describe(taint))))
}

/// Explains why the claim would not fit even if no other claim held a device.
fn mismatch(requests: &[Vec<Matches>], constraints: &[Constraint], empty: Rules) -> String {
    let unconstrained = Rules { constraints: false, ..empty };
    let fails = |requests| matches!(allocate(requests, constraints, unconstrained), Ok(None));
    if let Some([request]) = requests.chunks(1).find(|request| fails(request)) {
        return match request.iter().flat_map(Matches::all).count() {
            0 => format!(
                "no device matches request {}; check its class, selectors and capacity",
                name(request)
            ),
            count => format!(
                "request {} matches {}, but no node has enough of them",
                name(request),
                counted(count, "device")
            ),
        };
    }
    if constraints.is_empty() || fails(requests) {
        return "no node has the devices for all of its requests together".into();
    }
    let attributes: Vec<_> = constraints.iter().map(|constraint| constraint.attribute.as_str()).collect();
    format!("no set of devices meets its constraints on {}", attributes.join(" and "))
}

fn name<'a>(request: &'a [Matches]) -> &'a str {
    request.first().and_then(|first| first.alternative.spec.name.split('/').next()).unwrap_or_default()
}

impl Reason {
    fn because(self, detail: impl Into<String>) -> Verdict {
        Verdict { reason: self, detail: detail.into() }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MissingClass => "missing class",
            Self::NoMatch => "no match",
            Self::AllTaken => "all taken",
            Self::Unhealthy => "unhealthy",
            Self::Tainted => "tainted",
            Self::Fragmented => "fragmented",
            Self::Fits => "fits",
            Self::CannotTell => "cannot tell",
        })
    }
}
