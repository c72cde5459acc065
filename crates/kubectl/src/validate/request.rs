//! A claim's requests, and the lists that refer to them by name.

use api::{DeviceType, closest, reaches};

use super::check::{Check, Field};

/// A request, or one alternative of a request.
pub struct Request {
    /// The name as in an allocation: `gpu` or `gpu/large`.
    pub name: String,
    /// The type of device that the request's class selects, if the class is one of the chart's.
    pub device: Option<DeviceType>,
}

/// Returns the names in a config's or a constraint's `requests`, and reports those that the claim lacks.
pub fn request_names(check: &mut Check, list: &Field, requests: &[Request]) -> Vec<String> {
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
