//! Decides who may see tenants' names in the metrics. As with the kubelet's metrics, the API server authenticates the
//! token, and checks that its user may `get` this node's `nodes/metrics`.

use std::collections::HashMap;
use std::time::Duration;

use hyper::StatusCode;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::{ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

/// How long a successful review is cached, and so how long a revoked token still works.
const REVIEW_CACHE_TTL: Duration = Duration::from_secs(60);
/// Any pod can send tokens, and must not be able to flood the API server with reviews.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(250);
const REVIEW_LIMIT: Duration = Duration::from_secs(5);
const MAX_TOKEN_BYTES: usize = 16 << 10;

pub struct Reviewer {
    client: Client,
    node_name: String,
    /// When each token was allowed.
    allowed: Mutex<HashMap<String, Instant>>,
    review_lock: Mutex<()>,
}

impl Reviewer {
    pub fn new(client: &Client, node_name: &str) -> Self {
        Self {
            client: client.clone(),
            node_name: node_name.into(),
            allowed: Mutex::default(),
            review_lock: Mutex::default(),
        }
    }

    /// Checks the value of the `Authorization` header. The error is the HTTP status and the reason for the refusal.
    pub(super) async fn check(&self, header: &str) -> Result<(), (StatusCode, String)> {
        let token = header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let token =
            token.map(|(_, token)| token.trim()).filter(|token| (1..=MAX_TOKEN_BYTES).contains(&token.len()));
        let token =
            token.ok_or((StatusCode::UNAUTHORIZED, "expected a bearer token of up to 16 KiB".into()))?;
        if self.allowed.lock().await.get(token).is_some_and(|at| at.elapsed() < REVIEW_CACHE_TTL) {
            return Ok(());
        }
        let _review_lock = self.review_lock.lock().await;
        let reviewed = timeout(REVIEW_LIMIT, self.review(token)).await;
        let unanswered =
            |cause| Err((StatusCode::SERVICE_UNAVAILABLE, format!("cannot review the token: {cause}")));
        let verdict = match reviewed {
            Ok(Ok(verdict)) => verdict,
            Ok(Err(error)) => unanswered(kubelet_plugin::describe(&error)),
            Err(_) => unanswered("no answer in time".into()),
        };
        if verdict.is_ok() {
            let mut allowed = self.allowed.lock().await;
            allowed.retain(|_, at| at.elapsed() < REVIEW_CACHE_TTL);
            allowed.insert(token.into(), Instant::now());
        } else {
            sleep(PAUSE_AFTER_REFUSAL).await;
        }
        verdict
    }

    async fn review(&self, token: &str) -> kube::Result<Result<(), (StatusCode, String)>> {
        let spec = TokenReviewSpec { token: Some(token.into()), audiences: None };
        let (review, post) = (TokenReview { spec, ..Default::default() }, PostParams::default());
        let status = Api::<TokenReview>::all(self.client.clone()).create(&post, &review).await?.status;
        let Some(user) =
            status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user)
        else {
            return Ok(Err((StatusCode::UNAUTHORIZED, "the API server does not accept the token".into())));
        };
        let refusal = format!(
            "{} may not get nodes/metrics of {}",
            user.username.as_deref().unwrap_or_default(),
            self.node_name
        );
        let wanted = ResourceAttributes {
            verb: Some("get".into()),
            resource: Some("nodes".into()),
            subresource: Some("metrics".into()),
            name: Some(self.node_name.clone()),
            ..Default::default()
        };
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            resource_attributes: Some(wanted),
            non_resource_attributes: None,
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        let status =
            Api::<SubjectAccessReview>::all(self.client.clone()).create(&post, &review).await?.status;
        Ok(status.is_some_and(|status| status.allowed).then_some(()).ok_or((StatusCode::FORBIDDEN, refusal)))
    }
}
