//! The settings and handles that the plugin's tasks share.

use std::sync::atomic::AtomicBool;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use kubelet_plugin::{Claims, Events, OwnNode};
use model::DriverName;
use model::domains::{DomainClaim, DomainDevice};
use node::containers::Containers;
use node::device_metadata::{ClaimMetadata, Described};
use node::specs::domains::GoClaims;
use node::specs::{GrantHook, domains};
use node::{NodeSnapshot, NodeState};
use process::Fatal;
use tokio::sync::{Notify, watch};

use super::settings::Settings;

pub struct Context {
    pub settings: Settings,
    pub client: Client,
    pub claims: Claims,
    pub own_node: OwnNode,
    pub events: Events,
    pub containers: Containers,
    pub grant_hook: GrantHook,
    pub states: watch::Receiver<NodeState>,
    /// Set when a prepare has seen another state of the fabric than the last scan did.
    pub is_scan_stale: AtomicBool,
    /// Wakes the janitor.
    pub leftovers: Notify,
}

impl Context {
    pub fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &self.settings.namespace)
    }

    pub fn go_claims(&self) -> GoClaims<'_> {
        GoClaims(&self.settings.specs)
    }

    pub fn boot_id(&self) -> String {
        self.settings.host.kernel().boot_id().unwrap_or_default()
    }

    /// Writes the claim's metadata files and CDI spec. The caller holds the claim's lock.
    pub fn write_spec(&self, claim: &DomainClaim, node: &NodeSnapshot) -> Result<(), Fatal> {
        let Settings { claims, node_name, specs, .. } = &self.settings;
        let metadata = claim.metadata.as_ref().map(|held| ClaimMetadata {
            files: &claims.device_metadata,
            driver: DriverName::COMPUTE_DOMAIN,
            uid: &claim.uid,
            namespace: &claim.namespace,
            name: &claim.name,
            pod_claim_name: held.pod_claim_name.as_deref(),
        });
        if let Some((files, held)) = metadata.as_ref().zip(claim.metadata.as_ref()) {
            files.write(claim.devices.iter().map(|DomainDevice { request, name, .. }| Described {
                request,
                pool: node_name,
                name,
                attributes: held.attributes.clone(),
            }))?;
        }
        let Some(spec) = domains::spec(claim, metadata.as_ref(), node) else { return Ok(()) };
        Ok(specs.write(&domains::file(&claim.uid), &self.grant_hook.apply(spec)).map(drop)?)
    }

    /// Removes a claim's CDI spec, whichever driver wrote it, and its metadata. The caller holds the claim's lock.
    pub fn remove_spec(&self, uid: &str) -> Result<(), Fatal> {
        self.settings.specs.remove(&domains::file(uid)).and_then(|()| self.go_claims().remove(uid))?;
        Ok(self.settings.claims.device_metadata.remove(uid)?)
    }
}
