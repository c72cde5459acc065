//! Checks the names and types in selectors and constraints. An unknown name is only a warning, since another release
//! may publish it.

use api::DeviceType;

use super::check::{Check, Field};
use super::names;
use crate::gpu_driver::DRIVER_NAME;
use crate::selector::{Reference, Section, Selector};

/// `device` is the type that the request's class selects, if the class is one of the chart's.
pub fn check_list(check: &mut Check, selectors: &Field, device: Option<DeviceType>) {
    for selector in check.list(selectors) {
        let [cel] = check.fields(&selector, ["cel"]);
        let [expression] = check.fields(&cel, ["expression"]);
        match expression.value.as_str().map(Selector::parse) {
            Some(Ok(selector)) => {
                check_names(check, &expression, &selector);
                check_types(check, &expression, &selector, device);
            }
            Some(Err(cause)) => check.error(expression.mistake(format!("is not valid CEL: {cause}"))),
            None => check.error(expression.expected("a CEL expression")),
        }
    }
}

fn check_names(check: &mut Check, expression: &Field, selector: &Selector) {
    for driver in selector.drivers() {
        if names::misspelt_domain(driver) == Some(DRIVER_NAME) {
            check.error(
                expression.mistake(format!("asks for the driver {driver:?}")).suggesting(Some(DRIVER_NAME)),
            );
        }
    }
    selector.references().for_each(|reference| check_reference(check, expression, &reference));
}

fn check_types(check: &mut Check, expression: &Field, selector: &Selector, device: Option<DeviceType>) {
    for error in selector.type_errors(|reference| Some(names::published(reference)?.0)) {
        check.error(expression.mistake(error.problem).suggesting(error.suggestion));
    }
    let Some(device) = device else { return };
    let obstacle = selector.requirements().into_iter().find_map(|(reference, value)| {
        let (name, (_, owners)) = (reference.name?, names::published(&reference)?);
        let class_for = |is_it: &dyn Fn(DeviceType) -> bool| {
            names::CLASSES.iter().find(|(_, its)| is_it(*its)).map(|(class, _)| class)
        };
        match value {
            Some(wanted) if name == "type" && wanted != device.name() => {
                Some((format!("asks for the type {wanted:.40?}"), class_for(&|its| its.name() == wanted)))
            }
            _ => (!owners.contains(&device))
                .then(|| (format!("reads {name}"), class_for(&|its| owners.contains(&its)))),
        }
    });
    if let Some((what, class)) = obstacle {
        let fix = class.map(|class| format!("; use the class {class}")).unwrap_or_default();
        check.error(
            expression.mistake(format!(
                "{what}, but the request's class is for {device}, so it never matches{fix}"
            )),
        );
    }
}

/// Checks a `matchAttribute` or a `distinctAttribute`, which may be missing.
pub fn check_attribute(check: &mut Check, attribute: &Field) {
    if attribute.value.is_null() {
        return;
    }
    let Some(key) = check.name(attribute) else { return };
    let section = Section::Attributes;
    if let Some((domain, name)) = key.split_once('/') {
        for name in [None, Some(name)] {
            check_reference(check, attribute, &Reference { section, domain, name });
        }
    } else {
        let qualify = |name: String| if name.contains('/') { name } else { format!("{DRIVER_NAME}/{name}") };
        let meant = names::closest_published(section, key).map(qualify);
        check.error(attribute.expected("a domain, a slash and a name").suggesting(meant));
    }
}

fn check_reference(check: &mut Check, node: &Field, reference: &Reference) {
    let Reference { section, domain, name } = *reference;
    let noun = section.noun();
    let (problem, meant) = match name {
        None if let Some(meant) = names::misspelt_domain(domain) => {
            (format!("has the unknown domain {domain:?}"), Some(meant.into()))
        }
        Some(name) if domain == DRIVER_NAME && names::published(reference).is_none() => (
            format!("has the {noun} {name:?}, which {domain} does not publish"),
            names::closest_published(section, name),
        ),
        Some(name) if let Some(meant) = names::misspelt_standard(domain, name) => {
            (format!("has the unknown {noun} {name:?}"), Some(meant.into()))
        }
        _ => return,
    };
    check.warning(node.mistake(problem).suggesting(meant));
}
