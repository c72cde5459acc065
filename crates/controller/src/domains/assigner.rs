//! Writes the ConfigMaps that give each domain its channel.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::resource::v1::ResourceSlice;
use kube::api::{ListParams, PostParams};
use kube::{Api, ResourceExt};
use model::domains::names::{CHANNEL_ANNOTATION, STATE_LABEL};
use model::domains::{Assignment, ComputeDomain, Owner, Shared};
use model::{DriverName, imex};

use super::channels;
use super::settings::Settings;
use super::view::View;
use super::writer::{Writer, request, title};

const RETRY: Duration = Duration::from_secs(5);

pub struct Assigner {
    pub band: Range<u32>,
    max_per_namespace: usize,
    /// In seconds.
    quarantine: i64,
    /// When a domain last went without a channel, and why.
    failure: Option<(Instant, String)>,
}

impl Assigner {
    pub fn new(band: Range<u32>, settings: &Settings) -> Self {
        let quarantine = settings.quarantine.as_secs().cast_signed();
        Self { band, max_per_namespace: settings.max_per_namespace, quarantine, failure: None }
    }

    /// Returns the assignments that have an owner, by its UID.
    pub async fn pass(&mut self, writer: &mut Writer, view: &View) -> BTreeMap<String, Assignment> {
        let mut owned = self.advance(writer, view).await;
        let is_due = |domain: &ComputeDomain| {
            domain.template_name().is_some() && !self.is_at_its_limit(domain, &owned)
        };
        let new = view.live_domains().filter(|(uid, domain)| !owned.contains_key(*uid) && is_due(domain));
        let new = Vec::from_iter(new.map(|(_, domain)| domain));
        if !new.is_empty() && self.failure.as_ref().is_none_or(|(at, _)| at.elapsed() >= RETRY) {
            self.failure =
                self.assign(writer, new, view, &mut owned).await.err().map(|cause| (Instant::now(), cause));
        }
        owned
    }

    /// Why a domain has no channel.
    pub fn failure(&self, domain: &ComputeDomain, owned: &BTreeMap<String, Assignment>) -> String {
        if !self.is_at_its_limit(domain, owned) {
            return self.failure.as_ref().map(|(_, cause)| cause.clone()).unwrap_or_default();
        }
        format!(
            "its namespace has {} already. Delete a ComputeDomain, or raise resources.computeDomains.maxChannelsPerNamespace",
            self.max_per_namespace
        )
    }

    /// The channels of deleted domains count too, or one tenant could use up all of them.
    fn is_at_its_limit(&self, domain: &ComputeDomain, owned: &BTreeMap<String, Assignment>) -> bool {
        let owners = owned.values().flat_map(|own| &own.owner);
        owners.filter(|owner| domain.metadata.namespace.as_ref() == Some(&owner.namespace)).count()
            >= self.max_per_namespace
    }

    async fn advance(&self, writer: &mut Writer, view: &View) -> BTreeMap<String, Assignment> {
        let mut owned = BTreeMap::new();
        for map in view.config_maps.values() {
            let Some(stored) = Assignment::from_config_map(map) else { continue };
            let next = channels::advance(&stored, view, self.quarantine);
            let _ = writer.store(&next, Some(map)).await;
            owned.extend(next.owner.clone().map(|owner| (owner.uid, next)));
        }
        owned
    }

    /// Works from fresh lists, because a watch that is behind could give one domain two channels.
    async fn assign(
        &self,
        writer: &Writer,
        mut domains: Vec<&ComputeDomain>,
        view: &View,
        owned: &mut BTreeMap<String, Assignment>,
    ) -> Result<(), String> {
        let (api, slices) = (writer.config_maps(), Api::<ResourceSlice>::all(writer.client.clone()));
        let maps =
            request(api.list(&ListParams::default().labels(&format!("{STATE_LABEL}={}", Assignment::KIND))))
                .await?;
        let pools = ListParams::default().fields(&format!("spec.driver={},spec.nodeName=", DriverName::GPU));
        let devices =
            request(slices.list(&pools)).await?.into_iter().flat_map(|slice| slice.spec.devices).flatten();
        let of_pools = BTreeSet::from_iter(devices.filter_map(|device| imex::channel_of(&device.name)));
        let by_channel = |map: ConfigMap| Some((imex::channel_of(&map.name_any())?, map));
        let maps = BTreeMap::from_iter(maps.into_iter().filter_map(by_channel));
        let mut stored = BTreeMap::from_iter(
            maps.iter().map(|(channel, map)| (*channel, Assignment::from_config_map(map))),
        );

        let hint = |domain: &ComputeDomain| domain.annotation(CHANNEL_ANNOTATION)?.parse().ok();
        domains.sort_by_key(|domain| (hint(domain).is_none(), domain.metadata.creation_timestamp.clone()));
        for domain in domains {
            let (uid, namespace) = (domain.uid().unwrap_or_default(), domain.namespace().unwrap_or_default());
            if let Some(existing) = stored.values().flatten().find(|own| own.is_of(&uid)) {
                owned.insert(uid, existing.clone());
                continue;
            } else if self.is_at_its_limit(domain, owned) {
                continue;
            }
            let channel = channels::choose(&self.band, &stored, &of_pools, hint(domain))
                .ok_or_else(|| self.exhausted(view, &stored))?;
            let has_go_pods = channels::has_go_pods(view, &namespace, &uid);
            let owner = Owner {
                uid: uid.clone(),
                namespace,
                name: domain.name_any(),
                has_go_pods,
                ..Default::default()
            };
            let assignment = Assignment { channel, owner: Some(owner), since: view.now };
            let mut map = assignment.to_config_map();
            map.metadata.resource_version = maps.get(&channel).and_then(ResourceExt::resource_version);
            match map.metadata.resource_version {
                Some(_) => request(api.replace(&map.name_any(), &PostParams::default(), &map)).await?,
                None => request(api.create(&PostParams::default(), &map)).await?,
            };
            tracing::info!(channel, "gave {} a channel", title(&domain.metadata));
            stored.insert(channel, Some(assignment.clone()));
            owned.insert(uid, assignment);
        }
        Ok(())
    }

    fn exhausted(&self, view: &View, stored: &BTreeMap<u32, Option<Assignment>>) -> String {
        let mut unclaimed = stored
            .values()
            .flatten()
            .filter(|own| own.owner.iter().any(|owner| owner.unclaimed_since.is_some()));
        let holder = unclaimed.find_map(|own| channels::possible_holder(own, view, self.quarantine));
        format!(
            "all {} are in use. Delete a ComputeDomain{}, or widen resources.computeDomains.channels",
            self.band.len(),
            holder
                .map(|node| format!(", repair or delete the node {node}, which may still hold one"))
                .unwrap_or_default(),
        )
    }
}
