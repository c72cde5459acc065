//! Checks opaque configs, with the code that decodes and picks them when a claim is prepared.

use api::{Config, Entry, Kind, Mistake, Source};

use super::check::{Check, Field};
use super::request::{Request, request_names};
use super::{domains, names};
use crate::gpu_driver::DRIVER_NAME;

/// The API server's limit.
const MAX_PARAMETERS_BYTES: usize = 10 * 1024;

/// Checks the configs of a claim with these `requests`, or of a class if `requests` is `None`.
pub fn check_list(check: &mut Check, list: &Field, requests: Option<&[Request]>) {
    let nodes = check.list(list);
    let mut entries = Vec::new();
    for (index, node) in nodes.iter().enumerate() {
        let [named, opaque] = check.fields(node, ["requests", "opaque"]);
        let requests = requests.map(|requests| request_names(check, &named, requests)).unwrap_or_default();
        entries.extend(config(check, &opaque).map(|config| Entry {
            index,
            source: Source::Claim,
            requests,
            config,
        }));
    }
    let Some(requests) = requests else { return };

    let kind_of = |index: usize| nodes[index].get("opaque").get("parameters").get("kind");
    for request in requests {
        if let Some(Err(unsuited)) = request.device.map(|device| api::winner(&entries, &request.name, device))
        {
            let problem =
                format!("is {}, but request {:?} is for {}", unsuited.kind, request.name, unsuited.device);
            check.error(
                kind_of(unsuited.index).mistake(problem).suggesting(Some(unsuited.device.kind().name())),
            );
        }
    }
    for entry in entries.iter().filter(|entry| entry.requests.is_empty()) {
        let kind = entry.config.kind();
        if requests.iter().all(|request| request.device.is_some_and(|device| device.kind() != kind)) {
            let problem =
                format!("is {kind}, which suits none of the claim's requests, so the config has no effect");
            let meant =
                requests.first().and_then(|request| request.device).map(|device| device.kind().name());
            check.warning(kind_of(entry.index).mistake(problem).suggesting(meant));
        }
    }
}

/// Returns `None` if the config is invalid or belongs to another driver.
fn config(check: &mut Check, opaque: &Field) -> Option<Config> {
    let [driver, node] = check.fields(opaque, ["driver", "parameters"]);
    let name = check.name(&driver)?;
    if domains::check_opaque(check, &driver, &node) {
        return None;
    }
    if name != DRIVER_NAME {
        let is_ours = node.value["apiVersion"] == api::API_VERSION
            && Kind::ALL.iter().any(|kind| node.value["kind"] == kind.name());
        if !is_ours && names::misspelt(name, &[DRIVER_NAME]).is_none() {
            return None;
        }
        check.error(
            driver
                .mistake(format!("is {name:?}, so the config would be ignored"))
                .suggesting(Some(DRIVER_NAME)),
        );
    }
    parameters(check, &node)
}

pub fn parameters(check: &mut Check, node: &Field) -> Option<Config> {
    if node.value.to_string().len() > MAX_PARAMETERS_BYTES {
        check.error(node.mistake("is larger than the 10 KiB that Kubernetes allows"));
        return None;
    }
    let report = |mistake: Mistake| check.error(Mistake { path: node.path.join(&mistake.path), ..mistake });
    Config::decode(node.value).map_err(|mistakes| mistakes.0.into_iter().for_each(report)).ok()
}
