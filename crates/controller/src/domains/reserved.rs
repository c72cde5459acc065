//! The channels that no new IMEX pool may get.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client, ResourceExt};
use model::domains::{Assignment, Shared};
use process::cluster::{Mirror, mirror_by};

use super::settings::Settings;
use crate::pools::RANGE_SIZE;

/// A domain keeps its channel when the operator moves the band, so both count.
#[derive(Default)]
pub struct Reserved(Option<(BTreeSet<u32>, Mirror<u32>)>);

impl Reserved {
    pub fn watch(client: &Client, settings: Option<&Settings>) -> Self {
        Self(settings.and_then(|settings| {
            let band = settings.channels.clone()?.map(|channel| channel / RANGE_SIZE).collect();
            let range_of = |map: ConfigMap| {
                Assignment::from_config_map(&map)
                    .filter(|own| own.owner.is_some())
                    .map(|own| own.channel / RANGE_SIZE)
            };
            let maps = Api::namespaced(client.clone(), &settings.namespace);
            Some((band, mirror_by(maps, "", ResourceExt::name_any, range_of)))
        }))
    }

    /// The pools' ranges that have such a channel. It waits until they are known.
    pub async fn ranges(&mut self) -> Result<BTreeSet<u32>, process::Fatal> {
        let Some((band, assigned)) = &mut self.0 else { return Ok(BTreeSet::new()) };
        let assigned = assigned.wait_for(Option::is_some).await?;
        Ok(assigned.iter().flat_map(|all| all.values()).chain(&*band).copied().collect())
    }
}
