//! Gives each domain its template, finalizer, annotations and status.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use k8s_openapi::api::resource::v1::ResourceClaimTemplate;
use kube::api::{ObjectMeta, Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use kubelet_plugin::Events;
use model::domains::names::{self, CHANNEL_ANNOTATION, DOMAIN_KEY, NOT_READY_ANNOTATION};
use model::domains::{Assignment, Clique, ComputeDomain, DomainStatus, Readiness};
use serde_json::json;

use super::backoff::WriteBackoff;
use super::objects::{self, finalizer_patch, has_finalizer, label};
use super::status;
use super::view::View;
use super::writer::{Writer, title, version_of};

pub struct Server {
    events: Events,
    all_channels_namespaces: Vec<String>,
    backoffs: HashMap<String, WriteBackoff>,
    /// Each domain's last written status.
    written: HashMap<String, DomainStatus>,
    /// Whether this pass has left something for later.
    pub is_waiting: bool,
}

impl Server {
    pub fn new(events: Events, all_channels_namespaces: &[String]) -> Self {
        Self {
            events,
            all_channels_namespaces: all_channels_namespaces.into(),
            backoffs: HashMap::new(),
            written: HashMap::new(),
            is_waiting: false,
        }
    }

    pub fn begin_a_pass(&mut self, view: &View) {
        self.backoffs.retain(|uid, _| view.domains.contains_key(uid));
        self.written.retain(|uid, _| view.domains.contains_key(uid));
        self.is_waiting = false;
    }

    /// `assignment` has the domain's channel, or why it has none.
    pub async fn serve(
        &mut self,
        writer: &mut Writer,
        domain: &ComputeDomain,
        assignment: Result<&Assignment, String>,
        view: &View,
        cliques: Option<&BTreeMap<String, Clique>>,
    ) -> Readiness {
        let (uid, namespace) = (domain.uid().unwrap_or_default(), domain.namespace().unwrap_or_default());
        let mut reasons = Vec::from_iter(match (domain.template_name(), &assignment) {
            (None, _) => Some("it has no spec.channel; recreate it with one".into()),
            (_, Err(cause)) => {
                self.is_waiting = true;
                Some(format!("it has no IMEX channel: {cause}"))
            }
            (Some(name), Ok(_)) => ensure_template(writer, domain, name, view).await.err(),
        });
        if domain.wants_all_channels() && !self.all_channels_namespaces.contains(&namespace) {
            reasons.push(names::all_is_refused(&namespace));
        }
        let (nodes, node_reasons) = status::of_nodes(view.nodes_of(&namespace, &uid), view, cliques);
        reasons.extend(node_reasons);
        let is_at_fault = !reasons.is_empty();
        if nodes.len() < domain.min_nodes() {
            reasons.push(format!("fewer than {} nodes have a claim for it", domain.min_nodes()));
        }
        let readiness = Readiness::of(reasons.is_empty());
        let wanted = DomainStatus { status: readiness, nodes };
        // The CRD of an early Go driver drops some of each node's fields, so the stored status may never be the same.
        let is_pruned = |stored: &DomainStatus| {
            let mut pairs = stored.nodes.iter().zip(&wanted.nodes);
            (stored.status, stored.nodes.len()) == (wanted.status, wanted.nodes.len())
                && pairs.all(|(stored, wanted)| stored.name == wanted.name)
                && self.written.get(&uid) == Some(&wanted)
        };
        let is_stored = domain.status.as_ref().is_some_and(|stored| *stored == wanted || is_pruned(stored));

        let (channel, summary) =
            (assignment.ok().map(|own| own.channel.to_string()), status::summary(&reasons));
        let is_annotated = domain.annotation(NOT_READY_ANNOTATION) == summary.as_deref()
            && (channel.is_none() || domain.annotation(CHANNEL_ANNOTATION) == channel.as_deref());
        let has_finalizer = has_finalizer(&domain.metadata);
        if is_annotated && has_finalizer && is_stored {
            return readiness;
        }
        self.is_waiting = true;
        let is_urgent = readiness != domain.readiness();
        let Some(backoff) =
            WriteBackoff::after_a_write(self.backoffs.get(&uid).copied(), Instant::now(), is_urgent)
        else {
            return readiness;
        };
        self.backoffs.insert(uid.clone(), backoff);

        let (api, name) =
            (Api::<ComputeDomain>::namespaced(writer.client.clone(), &namespace), domain.name_any());
        let (title, basis, params) =
            (title(&domain.metadata), version_of(&domain.metadata), PatchParams::default());
        if !is_annotated || !has_finalizer {
            let mut patch = if has_finalizer {
                json!({"metadata": {"uid": uid}})
            } else {
                finalizer_patch(&domain.metadata, true)
            };
            patch["metadata"]["annotations"] = json!({NOT_READY_ANNOTATION: summary});
            channel.inspect(|channel| patch["metadata"]["annotations"][CHANNEL_ANNOTATION] = json!(channel));
            let _ = writer
                .write(&format!("annotate {title}"), &basis, api.patch(&name, &params, &Patch::Merge(patch)))
                .await;
            if let Some(summary) = summary
                .filter(|summary| is_at_fault && domain.annotation(NOT_READY_ANNOTATION) != Some(summary))
            {
                self.events.warn_about(
                    domain.object_ref(&()),
                    "NotReady",
                    &format!("{title} is not ready: {summary}"),
                );
            }
        }
        if !is_stored {
            let patch = Patch::Merge(json!({"status": wanted}));
            if writer
                .write(
                    &format!("write the status of {title}"),
                    &basis,
                    api.patch_status(&name, &params, &patch),
                )
                .await
                .is_ok()
            {
                self.written.insert(uid, wanted);
            }
        }
        readiness
    }
}

async fn ensure_template(
    writer: &mut Writer,
    domain: &ComputeDomain,
    name: &str,
    view: &View,
) -> Result<(), String> {
    let (uid, namespace) = (domain.uid().unwrap_or_default(), domain.namespace().unwrap_or_default());
    let has_name =
        |own: &&ObjectMeta| own.namespace == domain.metadata.namespace && own.name.as_deref() == Some(name);
    match view.templates.iter().find(has_name) {
        Some(template) if label(template, DOMAIN_KEY) == uid => Ok(()),
        Some(_) => Err(format!("the ResourceClaimTemplate {name} belongs to another ComputeDomain")),
        None => {
            let templates = Api::<ResourceClaimTemplate>::namespaced(writer.client.clone(), &namespace);
            writer.create(&templates, &uid, objects::template(domain, name)).await
        }
    }
}
