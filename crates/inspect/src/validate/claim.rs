//! Checks a claim's spec: its requests, and what refers to them.

use api::{DeviceType, closest, reaches};

use super::check::{Check, NodeSnapshot};
use super::{configs, names, selectors};

/// A request, or one alternative of a request.
pub struct Request {
    /// As in an allocation: `gpu` or `gpu/large`.
    pub name: String,
    /// What its class selects, if that is a well-known one.
    pub device: Option<DeviceType>,
}

/// In v1beta1 a request `is_flat`: it has no `exactly` around its fields.
pub fn check_spec(check: &mut Check, spec: &NodeSnapshot, is_flat: bool) {
    let [devices] = check.fields(spec, ["devices"]);
    let [requests, constraints, config] = check.fields(&devices, ["requests", "constraints", "config"]);
    let requests = check.list(&requests);
    let requests: Vec<_> =
        requests.iter().flat_map(|request| alternatives(check, request, is_flat)).collect();
    for constraint in check.list(&constraints) {
        let [named, matching, distinct] =
            check.fields(&constraint, ["requests", "matchAttribute", "distinctAttribute"]);
        request_names(check, &named, &requests);
        [matching, distinct].iter().for_each(|attribute| selectors::check_attribute(check, attribute));
    }
    configs::check_list(check, &config, Some(&requests));
}

fn alternatives(check: &mut Check, request: &NodeSnapshot, is_flat: bool) -> Vec<Request> {
    let [name, exactly, first_available] = check.fields(request, ["name", "exactly", "firstAvailable"]);
    let name = check.name(&name).unwrap_or_default();
    if !first_available.value.is_null() {
        let subrequests = check.list(&first_available);
        let subrequest = |node: &NodeSnapshot| Request {
            name: format!("{name}/{}", check.name(&node.get("name")).unwrap_or_default()),
            device: check_selection(check, node),
        };
        return subrequests.iter().map(subrequest).collect();
    }
    let has_exactly = !exactly.value.is_null();
    if is_flat && has_exactly {
        check.error(exactly.mistake("does not exist in v1beta1; use resource.k8s.io/v1"));
    } else if !is_flat && !has_exactly {
        check.error(
            exactly.mistake("is missing; after v1beta1, deviceClassName and the selectors go under it"),
        );
    }
    let selection = if has_exactly { &exactly } else { request };
    let is_there = is_flat || has_exactly || !request.value["deviceClassName"].is_null();
    vec![Request { name: name.into(), device: is_there.then(|| check_selection(check, selection)).flatten() }]
}

fn check_selection(check: &mut Check, selection: &NodeSnapshot) -> Option<DeviceType> {
    let known =
        ["deviceClassName", "selectors", "allocationMode", "count", "adminAccess", "tolerations", "capacity"];
    let [class, selectors, ..] = check.fields(selection, known);
    selectors::check_list(check, &selectors);
    let name = check.name(&class)?;
    let meant = names::misspelt(name, &names::CLASSES.map(|(class, _)| class));
    if meant.is_some() && !check.classes.contains(name) {
        check.error(
            class
                .mistake(format!("is {name:?}, which neither the chart nor these files define"))
                .suggesting(meant),
        );
    }
    names::CLASSES.iter().find(|(class, _)| *class == name).map(|(_, device)| *device)
}

/// The names in a config's or a constraint's `requests`, each of which the claim must have.
pub fn request_names(check: &mut Check, list: &NodeSnapshot, requests: &[Request]) -> Vec<String> {
    let mut names = Vec::new();
    for node in check.list(list) {
        let Some(name) = check.name(&node) else { continue };
        if !requests.iter().any(|request| reaches(name, &request.name)) {
            let known: Vec<_> = requests.iter().map(|request| request.name.as_str()).collect();
            let parents = known.iter().filter_map(|name| Some(name.split_once('/')?.0));
            let mistake = node.expected(&format!("one of the claim's requests ({:.200})", known.join(", ")));
            check.error(mistake.suggesting(closest(name, parents.chain(known.iter().copied()))));
        }
        names.push(name.into());
    }
    names
}
