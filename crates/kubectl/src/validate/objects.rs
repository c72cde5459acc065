//! Finds the objects in a document, and tells which of them concern this driver.

use api::{ChannelConfig, Kind, Path, UNSUPPORTED_KINDS, closest};

use super::check::{Check, Field};
use super::document::Document;
use super::{claim, configs, domains, selectors};

const GROUP: &str = "resource.k8s.io";
const VERSIONS: [&str; 3] = ["resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1"];
const CLAIM: &str = "ResourceClaim";
const TEMPLATE: &str = "ResourceClaimTemplate";
const CLASS: &str = "DeviceClass";

pub struct Object<'a> {
    node: Field<'a>,
    /// `version` and `kind` are empty if the object lacks them.
    version: &'a str,
    kind: &'a str,
}

/// A document's objects, with arrays and lists unpacked.
pub fn within(document: &Document) -> impl Iterator<Item = Object<'_>> {
    unpack(Field { value: &document.value, path: Path::default() }, "", "")
}

/// The API server omits `apiVersion` and `kind` from the items of a list such as `ResourceClaimList`, so the items
/// inherit them from the list.
fn unpack<'a>(node: Field<'a>, version: &'a str, kind: &'a str) -> Box<dyn Iterator<Item = Object<'a>> + 'a> {
    let version = node.value["apiVersion"].as_str().unwrap_or(version);
    let kind = node.value["kind"].as_str().unwrap_or(kind);
    let (list, kind) = match kind.strip_suffix("List") {
        Some(item_kind) if node.value["items"].is_array() => (node.get("items"), item_kind),
        _ if node.value.is_array() => (node, kind),
        _ => return Box::new(std::iter::once(Object { node, version, kind })),
    };
    Box::new(
        list.items().filter(|item| !item.value.is_null()).flat_map(move |item| unpack(item, version, kind)),
    )
}

fn is_identifier(kind: &str) -> bool {
    !kind.is_empty() && kind.chars().all(|c| c.is_ascii_alphanumeric())
}

impl<'a> Object<'a> {
    /// Such as `ResourceClaim default/train`.
    pub fn title(&self) -> Option<String> {
        let metadata = &self.node.value["metadata"];
        let name = metadata["name"]
            .as_str()
            .or(metadata["generateName"].as_str())
            .filter(|name| !name.is_empty())?;
        let namespace = metadata["namespace"].as_str().map(|it| format!("{it:.63}/")).unwrap_or_default();
        Some(format!("{:.63} {namespace}{name:.253}", self.kind).trim_start().into())
    }

    pub fn class_name(&self) -> Option<&'a str> {
        self.node.value["metadata"]["name"].as_str().filter(|_| self.kind == CLASS)
    }

    /// Checks the object. Returns false if it is of a kind that this command skips.
    pub fn check(&self, check: &mut Check) -> bool {
        if !self.node.value.is_object() {
            check.error(self.node.expected("a Kubernetes object"));
        } else if let Some(kind) = self.resource_kind() {
            self.check_resource(check, kind);
        } else if VERSIONS.contains(&self.version) && !is_identifier(self.kind) {
            check.error(self.node.get("kind").expected("a kind, such as ResourceClaim"));
        } else if self.version.contains("nvidia") && closest(self.kind, [domains::KIND]).is_some() {
            domains::check_domain(check, &self.node);
        } else if self.kind == ChannelConfig::KIND {
            domains::check_config(check, &self.node);
        } else if self.is_config() {
            configs::parameters(check, &self.node);
        } else {
            return false;
        }
        true
    }

    fn resource_kind(&self) -> Option<&'static str> {
        let group = self.version.split('/').next().unwrap_or_default();
        let is_another_group = group.contains('.') && closest(group, [GROUP]).is_none();
        closest(self.kind, [CLAIM, TEMPLATE, CLASS]).filter(|_| !is_another_group)
    }

    fn is_config(&self) -> bool {
        // The Go driver's custom resources share the configs' API version.
        let has_version = self.version == api::API_VERSION && !self.kind.starts_with("ComputeDomain");
        let has_kind =
            closest(self.kind, Kind::ALL.map(Kind::name).into_iter().chain(UNSUPPORTED_KINDS)).is_some();
        let may_be_ours = !self.version.contains('.')
            || self.version.contains("nvidia")
            || closest(self.version, [api::API_VERSION]).is_some();
        has_version || has_kind && may_be_ours
    }

    fn check_resource(&self, check: &mut Check, kind: &str) {
        if kind != self.kind {
            check.error(self.node.get("kind").expected("a kind of resource.k8s.io").suggesting(Some(kind)));
        }
        if !VERSIONS.contains(&self.version) {
            let mistake = self.node.get("apiVersion").expected("resource.k8s.io/v1, v1beta2 or v1beta1");
            check.error(mistake.suggesting(closest(self.version, VERSIONS)));
        }
        let is_flat = self.version.ends_with("v1beta1");
        let [spec] = check.fields(&self.node, ["spec"]);
        if VERSIONS[1..].contains(&self.version) {
            let problem = format!(
                "is {}, which a cluster serves only if its administrator has turned that on",
                self.version
            );
            check.warning(self.node.get("apiVersion").mistake(problem).suggesting(Some(VERSIONS[0])));
        }
        match kind {
            CLASS => {
                let [selectors, config] = check.fields(&spec, ["selectors", "config"]);
                selectors::check_list(check, &selectors, None);
                configs::check_list(check, &config, None);
            }
            TEMPLATE => {
                let [inner] = check.fields(&spec, ["spec"]);
                if inner.value.is_null() {
                    check.error(inner.expected("the claim's spec"));
                }
                claim::check_spec(check, &inner, is_flat);
            }
            _ => claim::check_spec(check, &spec, is_flat),
        }
    }
}
