//! Removes the templates of deleted domains and then those domains, and the Go driver's idle DaemonSets.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use model::domains::ComputeDomain;
use model::domains::names::{DOMAIN_KEY, TARGET_LABEL};

use super::objects::{has_finalizer, label};
use super::view::View;
use super::writer::Writer;

pub async fn remove(writer: &mut Writer, view: &View) {
    let labelled = BTreeSet::from_iter(view.nodes.values().filter_map(|node| node.go_domain.as_deref()));
    for set in view.go_daemon_sets.iter().filter(|set| !labelled.contains(label(set, DOMAIN_KEY))) {
        writer.delete::<DaemonSet>(set).await;
    }
    let mut with_template = BTreeSet::new();
    for template in view
        .templates
        .iter()
        .filter(|template| ["Workload", "Daemon"].contains(&label(template, TARGET_LABEL)))
    {
        let uid = label(template, DOMAIN_KEY);
        let domain = view.domains.get(uid).map(|domain| &domain.metadata);
        let is_needed = match label(template, TARGET_LABEL) {
            "Daemon" => view.go_daemon_sets.iter().any(|set| label(set, DOMAIN_KEY) == uid),
            _ => domain.is_some_and(|domain| domain.deletion_timestamp.is_none()),
        };
        // After an uninstall, a template has no finalizer.
        if !is_needed && (has_finalizer(template) || template.deletion_timestamp.is_none()) {
            with_template.extend(domain.filter(|domain| domain.namespace == template.namespace).map(|_| uid));
            writer.delete::<ResourceClaimTemplate>(template).await;
        }
    }
    for (uid, domain) in &view.domains {
        if domain.metadata.deletion_timestamp.is_some() && !with_template.contains(uid.as_str()) {
            writer.delete::<ComputeDomain>(&domain.metadata).await;
        }
    }
}
