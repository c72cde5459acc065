//! A device as a selector sees it.

use api::Quantity;
use k8s_openapi::api::resource::v1::{Device, DeviceAttribute};

/// A device, reduced to the properties that selectors or constraints use. Most of a cluster's devices are equal in
/// these.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Subject {
    pub driver: String,
    pub is_shareable: bool,
    properties: Vec<(Section, String, Property)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Section {
    Attributes,
    Capacity,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub enum Property {
    Bool(bool),
    Int(i64),
    Text(String),
    Version(semver::Version),
    Quantity(Quantity),
    /// Malformed, or of a type that is newer than this release.
    Unreadable,
}

impl Section {
    pub fn named(field: &str) -> Option<Self> {
        match field {
            "attributes" => Some(Self::Attributes),
            "capacity" => Some(Self::Capacity),
            _ => None,
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Attributes => "attribute",
            Self::Capacity => "capacity",
        }
    }
}

impl Subject {
    /// Keeps the attributes and capacities whose names, without their domains, are `wanted`.
    pub fn of(driver: &str, device: &Device, wanted: impl Fn(&str) -> bool) -> Self {
        let wanted = |key: &str| wanted(qualified(driver, key).1);
        let attributes = device.attributes.iter().flatten().filter(|(key, _)| wanted(key));
        let attributes = attributes.map(|(key, value)| (Section::Attributes, key.clone(), attribute(value)));
        let capacities =
            device.capacity.iter().flatten().filter(|(key, _)| wanted(key)).map(|(key, capacity)| {
                (
                    Section::Capacity,
                    key.clone(),
                    capacity.value.0.parse().map_or(Property::Unreadable, Property::Quantity),
                )
            });
        Self {
            driver: driver.into(),
            is_shareable: device.allow_multiple_allocations == Some(true),
            properties: attributes.chain(capacities).collect(),
        }
    }

    pub fn get(&self, section: Section, domain_and_name: (&str, &str)) -> Option<&Property> {
        let mut properties = self.properties.iter();
        let found = properties
            .find(|(its, key, _)| *its == section && qualified(&self.driver, key) == domain_and_name);
        found.map(|(_, _, property)| property)
    }
}

/// Splits a key into its domain and its name. A key without a domain is in the driver's domain.
pub fn qualified<'a>(driver: &'a str, key: &'a str) -> (&'a str, &'a str) {
    key.split_once('/').unwrap_or((driver, key))
}

fn attribute(value: &DeviceAttribute) -> Property {
    (value.bool.map(Property::Bool))
        .or(value.int.map(Property::Int))
        .or_else(|| value.string.clone().map(Property::Text))
        .or_else(|| value.version.as_ref()?.parse().ok().map(Property::Version))
        .unwrap_or(Property::Unreadable)
}
