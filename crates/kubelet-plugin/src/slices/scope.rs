//! Which ResourceSlices belong to one writer.

/// A writer owns every slice in its scope, and deletes those that belong to none of its pools.
#[derive(Clone, Debug)]
pub(super) struct Scope {
    pub(super) driver: String,
    /// `None` for the driver's slices that have no `nodeName`.
    pub(super) node: Option<String>,
}

impl Scope {
    pub(super) fn new(driver: &str, node: Option<&str>) -> Self {
        Self { driver: driver.into(), node: node.map(String::from) }
    }

    pub(super) fn field_selector(&self) -> String {
        format!("spec.driver={},spec.nodeName={}", self.driver, self.node.as_deref().unwrap_or_default())
    }
}
