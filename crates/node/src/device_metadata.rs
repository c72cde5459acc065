//! Device metadata (KEP-5304): each request's containers get a file with the attributes of its devices.

use std::collections::BTreeMap;

use cdi::Mount;
use k8s_openapi::api::resource::v1::DeviceAttribute;
use model::DriverName;
use serde_json::{Value, json};

use crate::specs::edits;

const IN_CONTAINER: &str = "/var/run/kubernetes.io/dra-device-attributes";
const MAX_LABEL_BYTES: usize = 63;

/// One claim's files.
pub struct ClaimMetadata<'a> {
    pub files: &'a store::DeviceMetadata,
    pub driver: DriverName,
    pub uid: &'a str,
    pub namespace: &'a str,
    pub name: &'a str,
    /// The claim's name in its pod's spec, if the claim was made from a template.
    pub pod_claim_name: Option<&'a str>,
}

pub struct Described<'a> {
    /// The request's name, with any subrequest.
    pub request: &'a str,
    pub pool: &'a str,
    pub name: &'a str,
    pub attributes: BTreeMap<String, DeviceAttribute>,
}

/// Checks the names that become part of a path, and returns the pod's name for the claim unless that is empty.
pub fn check_names<'a>(
    pod_claim_name: Option<&str>,
    requests: impl IntoIterator<Item = &'a str>,
) -> Result<Option<String>, String> {
    let pod_claim_name = pod_claim_name.filter(|name| !name.is_empty());
    let annotation =
        pod_claim_name.map(|name| ("the annotation resource.kubernetes.io/pod-claim-name", name));
    let requests =
        Vec::from_iter(requests.into_iter().map(|name| ("the request's name", main_request(name))));
    match annotation.into_iter().chain(requests).find(|(_, name)| !kubelet_plugin::is_dns_label(name)) {
        None => Ok(pod_claim_name.map(String::from)),
        Some((subject, name)) => Err(format!(
            "{subject} is {:?}, but the device metadata's path needs a DNS label; \
             use up to {MAX_LABEL_BYTES} lower-case letters, digits and dashes",
            String::from_iter(name.chars().take(MAX_LABEL_BYTES + 1))
        )),
    }
}

impl ClaimMetadata<'_> {
    pub fn mount(&self, request: &str) -> Mount {
        edits::bind(&self.files.path(self.uid, main_request(request)), &self.path_in_container(request), "ro")
    }

    pub fn path_in_container(&self, request: &str) -> String {
        let claim = match self.pod_claim_name {
            Some(name) => format!("resourceclaimtemplates/{name}"),
            None => format!("resourceclaims/{}", self.name),
        };
        format!("{IN_CONTAINER}/{claim}/{}/{}-metadata.json", main_request(request), self.driver)
    }

    /// The caller holds the claim's lock.
    pub fn write<'a>(&self, devices: impl IntoIterator<Item = Described<'a>>) -> Result<(), store::Error> {
        let mut requests = BTreeMap::<_, Vec<_>>::new();
        for Described { request, pool, name, attributes } in devices {
            let device =
                json!({"driver": self.driver.0, "pool": pool, "name": name, "attributes": attributes});
            requests.entry(request).or_default().push(device);
        }
        for (request, devices) in requests {
            let content = format!("{:#}\n", self.document(request, devices));
            let file = self.files.write(self.uid, main_request(request), content.as_bytes())?;
            driver_volume::share_with_containers(&file).map_err(|cause| store::Error::Io(file, cause))?;
        }
        Ok(())
    }

    fn document(&self, request: &str, devices: Vec<Value>) -> Value {
        let mut document = json!({
            "apiVersion": "metadata.resource.k8s.io/v1alpha1",
            "kind": "DeviceMetadata",
            "metadata": {"name": self.name, "namespace": self.namespace, "uid": self.uid, "generation": 1},
            "requests": [{"name": request, "devices": devices}],
        });
        if let Some(name) = self.pod_claim_name {
            document["podClaimName"] = name.into();
        }
        document
    }
}

fn main_request(request: &str) -> &str {
    request.split_once('/').map_or(request, |(main, _)| main)
}
