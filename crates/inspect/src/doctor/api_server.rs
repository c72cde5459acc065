//! All of `doctor`'s requests to the API server. Only reading the DeviceClasses needs more rights than the plugin has.

use std::time::Duration;

use api::cluster::prerequisites::CLASSES;
use k8s_openapi::api::core::v1::{Node, NodeSystemInfo};
use k8s_openapi::api::resource::v1::{
    Counter, CounterSet, Device, DeviceClass, DeviceTaint, ResourcePool, ResourceSlice, ResourceSliceSpec,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::Api;
use kube::api::{ListParams, PostParams};
use model::DriverName;

use super::settings::Settings;

const TRIAL: &str = "trial";

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error("no access to a cluster: {0}")]
    NoCredentials(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Other(String),
}

pub type Answer<T> = Result<T, Refusal>;

/// The API server's answers. If the request for its version fails, no other request is made.
pub type Access = Answer<Answers>;

pub struct Answers {
    pub version: Info,
    pub node: Answer<Node>,
    pub slices: Answer<Vec<ResourceSlice>>,
    pub classes: [Answer<DeviceClass>; 2],
    /// What the API server keeps, in a dry run, of a slice with a tainted and shareable device.
    pub trial_device: Answer<ResourceSliceSpec>,
    /// The same for a slice with shared counters. From Kubernetes 1.35, one slice can't have both devices and counters.
    pub trial_counters: Answer<ResourceSliceSpec>,
}

impl Answers {
    pub async fn gather(settings: &Settings, node_name: &str) -> Access {
        let client = kubelet_plugin::connect(settings.kubeconfig.as_deref()).await;
        let client = client.map_err(|cause| Refusal::NoCredentials(cause.to_string()))?;
        let (limit, driver) = (settings.api_timeout, settings.installation.store.driver);
        let version = ask(limit, client.apiserver_version()).await?;

        let (nodes, slices, classes) = (Api::all(client.clone()), Api::all(client.clone()), Api::all(client));
        let own = ListParams::default().fields(&format!("spec.driver={driver},spec.nodeName={node_name}"));
        let dry_run = async |spec| {
            let metadata = ObjectMeta { generate_name: Some("dry-run-".into()), ..Default::default() };
            let parameters = PostParams { dry_run: true, ..Default::default() };
            ask(limit, slices.create(&parameters, &ResourceSlice { metadata, spec }))
                .await
                .map(|slice| slice.spec)
        };
        let [with_device, with_counters] = trials(driver, node_name);
        let (node, slices, gpu, mig, trial_device, trial_counters) = tokio::join!(
            ask(limit, nodes.get(node_name)),
            ask(limit, slices.list(&own)),
            ask(limit, classes.get(CLASSES[0])),
            ask(limit, classes.get(CLASSES[1])),
            dry_run(with_device),
            dry_run(with_counters),
        );
        Ok(Self {
            version,
            node,
            slices: slices.map(|list| list.items),
            classes: [gpu, mig],
            trial_device,
            trial_counters,
        })
    }

    pub fn node_info(&self) -> Option<&NodeSystemInfo> {
        self.node.as_ref().ok()?.status.as_ref()?.node_info.as_ref()
    }
}

async fn ask<T>(limit: Duration, call: impl Future<Output = kube::Result<T>>) -> Answer<T> {
    let answer = tokio::time::timeout(limit, call).await;
    answer.map_err(|_| Refusal::Other(format!("no answer within {limit:?}")))?.map_err(|error| match &error {
        kube::Error::Api(status) if status.code == 404 => Refusal::NotFound(kubelet_plugin::describe(&error)),
        kube::Error::Api(status) if status.code == 403 => {
            Refusal::Other("this account lacks the permission".into())
        }
        _ => Refusal::Other(kubelet_plugin::describe(&error)),
    })
}

fn trials(driver: DriverName, node_name: &str) -> [ResourceSliceSpec; 2] {
    let empty = ResourceSliceSpec {
        driver: driver.to_string(),
        node_name: Some(node_name.into()),
        pool: ResourcePool { name: node_name.into(), generation: 0, resource_slice_count: 1 },
        ..Default::default()
    };
    let taint =
        DeviceTaint { key: format!("{driver}/{TRIAL}"), effect: "NoSchedule".into(), ..Default::default() };
    let device = Device {
        name: TRIAL.into(),
        taints: Some(vec![taint]),
        allow_multiple_allocations: Some(true),
        ..Default::default()
    };
    let counters = CounterSet {
        name: TRIAL.into(),
        counters: [(TRIAL.into(), Counter { value: Quantity("1".into()) })].into(),
    };
    [
        ResourceSliceSpec { devices: Some(vec![device]), ..empty.clone() },
        ResourceSliceSpec { shared_counters: Some(vec![counters]), ..empty },
    ]
}
