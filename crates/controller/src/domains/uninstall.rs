//! Removes what the controller has made. The ComputeDomains and their templates stay, but can then be deleted.

use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::resource::v1::{DeviceClass, ResourceClaimTemplate};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use model::domains::names::{CHANNEL_CLASS, SERVING, STATE_LABEL};
use model::domains::{ComputeDomain, Serving, Shared};
use serde::de::DeserializeOwned;

use super::objects::{finalizer_patch, has_finalizer};

/// False if the release has no ComputeDomains, or if they are still the Go driver's.
pub async fn serves_domains(client: &Client) -> kube::Result<bool> {
    let map = Api::<ConfigMap>::default_namespaced(client.clone()).get_opt(SERVING).await?;
    Ok(map.and_then(|map| Serving::from_config_map(&map)).is_some_and(|serving| serving.domains))
}

/// `keeps_channels` leaves the assignments for a later install, because pods may still have their channels.
pub async fn remove_all(client: &Client, serves_domains: bool, keeps_channels: bool) -> kube::Result<()> {
    let maps = Api::<ConfigMap>::default_namespaced(client.clone());
    if serves_domains {
        remove_finalizers::<ResourceClaimTemplate>(client).await?;
        remove_finalizers::<ComputeDomain>(client).await?;
        let classes = Api::<DeviceClass>::all(client.clone());
        if classes.get_opt(CHANNEL_CLASS).await?.is_some() {
            classes.delete(CHANNEL_CLASS, &DeleteParams::default()).await?;
        }
    }
    let selector =
        if keeps_channels { format!("{STATE_LABEL},{STATE_LABEL}!=channel") } else { STATE_LABEL.into() };
    maps.delete_collection(&DeleteParams::default(), &ListParams::default().labels(&selector)).await.map(drop)
}

async fn remove_finalizers<K>(client: &Client) -> kube::Result<()>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned,
{
    let all = Api::<K>::all(client.clone()).list_metadata(&ListParams::default()).await?;
    for object in all.iter().filter(|object| has_finalizer(&object.metadata)) {
        let api = Api::<K>::namespaced(client.clone(), &object.namespace().unwrap_or_default());
        let patch = Patch::Merge(finalizer_patch(&object.metadata, false));
        api.patch_metadata(&object.name_any(), &PatchParams::default(), &patch).await?;
    }
    Ok(())
}
