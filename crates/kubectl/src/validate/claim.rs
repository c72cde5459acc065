//! Checks a claim's spec: its requests, and what refers to them.

use api::DeviceType;
use api::cluster::domain_names::CHANNEL_CLASS;

use super::check::{Check, Field};
use super::request::{Request, request_names};
use super::{configs, names, selectors};

/// `is_flat` is for v1beta1, where a request has no `exactly` around its fields.
pub fn check_spec(check: &mut Check, spec: &Field, is_flat: bool) {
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

fn alternatives(check: &mut Check, request: &Field, is_flat: bool) -> Vec<Request> {
    let [name, exactly, first_available] = check.fields(request, ["name", "exactly", "firstAvailable"]);
    let name = check.name(&name).unwrap_or_default();
    if !first_available.value.is_null() {
        let subrequests = check.list(&first_available);
        let subrequest = |node: &Field| Request {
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

fn check_selection(check: &mut Check, selection: &Field) -> Option<DeviceType> {
    let known =
        ["deviceClassName", "selectors", "allocationMode", "count", "adminAccess", "tolerations", "capacity"];
    let [class, selectors, ..] = check.fields(selection, known);
    let device = names::CLASSES.iter().find(|(name, _)| class.value == *name).map(|(_, device)| *device);
    // The files may define a class of that name in another way.
    let is_redefined = class.value.as_str().is_some_and(|name| check.classes.contains(name));
    selectors::check_list(check, &selectors, device.filter(|_| !is_redefined));
    let name = check.name(&class)?;
    let meant = names::misspelt(name, &names::CLASSES.map(|(class, _)| class))
        .or(names::misspelt(name, &[CHANNEL_CLASS]));
    if meant.is_some() && !check.classes.contains(name) {
        check.error(
            class
                .mistake(format!("is {name:?}, which neither the chart nor these files define"))
                .suggesting(meant),
        );
    }
    device
}
