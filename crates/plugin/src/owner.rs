//! What only one of a node's plugin pods may do: watch health, publish, label, change GPUs, enforce and clean up.

use std::convert::Infallible;
use std::sync::Arc;

use kubelet_plugin::{Publisher, Status};
use model::devices::Shares;
use model::faults::Checked;
use model::overrides::NodeOverrides;
use nvidia::GpuUsage;
use prepare::{Context, StatusWriter, janitor};
use process::Fatal;
use process::supervisor::Group;
use store::Lock;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::enforcement::Enforcement;
use crate::health::Watcher;
use crate::load::IdleTimes;
use crate::operations::{Operation, Repartition};
use crate::pod_replacement::Replacement;
use crate::pool::PoolBuilder;
use crate::repair::{Repairer, Reset};
use crate::retention::Retention;
use crate::settings::Settings;
use crate::spec_keeper::SpecKeeper;
use crate::takeover::Takeover;
use crate::{
    fabric_partitions, hand_over, labels, load, maintenance, memory_limits, migration, operations, repair,
};

pub struct Owner<'a> {
    pub settings: &'a Settings,
    pub client: kube::Client,
    pub context: Arc<Context>,
    pub statuses: Arc<StatusWriter>,
    pub publisher: Publisher,
    pub overrides: watch::Receiver<Option<NodeOverrides>>,
    pub retention: Arc<Retention>,
    pub takeover: Takeover,
    /// `None` if health checks are off.
    pub watcher: Option<Watcher>,
    pub enforcement: Enforcement,
    pub repairer: Arc<Repairer>,
    /// The regular samples of the GPUs' load.
    pub samples: watch::Sender<Vec<GpuUsage>>,
    pub idle: Arc<IdleTimes>,
}

impl Owner<'_> {
    /// Waits for the ownership lock, and then runs the owner's tasks until one fails or the future is dropped.
    pub async fn run(self, server: Status) -> Result<Infallible, Fatal> {
        let ownership = tokio::select! {
            lock = self.become_owner(&server) => Arc::new(lock?),
            Some(never) = async { Some(self.watcher.as_ref()?.fault_list.follow().await) } => match never {},
        };
        tracing::info!("this instance now publishes and cleans up");

        let (settings, client, context) = (self.settings, &self.client, &self.context);
        let operations: [Arc<dyn Operation>; 2] = [
            Arc::new(Repartition(settings.mig_layout.clone())),
            Arc::new(Reset { repairer: self.repairer.clone(), runtime: Handle::current() }),
        ];
        let (published, (replan, replanned)) = (self.publisher.published(), watch::channel(()));
        repair::withdraw_interrupted(&self.repairer).await?;
        let (pool, wanted) = watch::channel(None);
        let (withheld, lists) = watch::channel(None);
        let builder = PoolBuilder {
            withheld,
            settings,
            operations: &operations,
            overrides: self.overrides,
            replanned: replanned.clone(),
        };
        let mut tasks = Group::default();
        tasks.add("the pool", async {
            let _watching = match self.watcher {
                Some(watcher) => Some(watcher.start().await?),
                None => None,
            };
            builder.run(context, pool).await
        });
        tasks.add("the list of withheld GPUs", crate::withheld::annotate(context.own_node.clone(), lists));
        tasks.add("the publisher", async { Ok(self.publisher.run(wanted).await) });
        tasks.add(
            "the keeper of CDI specs",
            SpecKeeper::new(context.clone(), self.retention).run(context.states.clone()),
        );
        tasks.add("the pending releases", janitor::finish_releases(context));
        tasks.add("the janitor", janitor::sweep_regularly(context, &self.statuses));
        tasks.add("enforcement", self.enforcement.run(context.clone(), ownership.clone()));
        tasks.add("maintenance", maintenance::run(context.states.clone(), context.clone()));
        for operation in &operations {
            tasks.add(
                operation.reason(),
                operations::run(operation.clone(), context.clone(), published.clone(), replanned.clone()),
            );
        }
        tasks.add(
            "the repair of GPUs",
            repair::run(self.repairer, settings.reboot_sentinel.as_deref(), replan),
        );
        tasks.add("the fabric partitions", fabric_partitions::follow(context));
        tasks.add("the memory limits", memory_limits::serve(context, &settings.host.host_root));
        let usages = load::Usages::new(&context.store, self.statuses.clone(), settings.idle_time);
        tasks
            .add("the watch on the load", load::follow(context, self.idle, usages, self.samples.subscribe()));
        if settings.policy.checks_hand_over {
            tasks.add("the hand-over checks", hand_over::run(context, self.samples.subscribe()));
        } else if let Err(cause) = context.store.hand_overs.clear().map(|()| context.store.changes.note()) {
            tracing::warn!("{cause}");
        }
        let (policy, metrics) = (settings.policy, &settings.metrics);
        let needs_samples = policy.checks_hand_over
            || policy.shares != Shares::Disabled
            || metrics.http.or(metrics.https).is_some();
        if settings.health.is_none() && needs_samples {
            tasks.add(
                "the samples of the load",
                load::sample_without_a_monitor(context, self.samples.clone()),
            );
        }
        if settings.labels_clique {
            tasks.add("the clique label", labels::run(context.states.clone(), context.own_node.clone()));
        }
        if let Some(daemon_set) = &settings.mps_daemon_set {
            let (node_name, events, daemons) = (&context.node_name, &context.events, context.daemons.clone());
            let replacement = Replacement { client, daemon_set, node_name, events, daemons };
            tasks.add("the MPS pod's replacement", replacement.keep_current());
        }
        tasks.add("the watch for the Go driver", async { Ok(self.takeover.warn_if_it_returns().await) });
        tasks.add("the Go driver's clean-up", async {
            Ok(migration::delete_mps_deployments(context, client, &settings.go_driver_namespaces).await)
        });
        if settings.removes_device_plugin_resources {
            tasks.add("the device plugin's clean-up", migration::remove_device_plugin_resources(context));
        }
        Err(tasks.run().await)
    }

    async fn become_owner(&self, server: &Status) -> Result<Lock, store::Error> {
        // Register first: publishing devices that the kubelet can't prepare would attract pods that never start.
        server.registered().await;
        let locks = &self.context.store.locks;
        if let Some(lock) = locks.try_ownership()? {
            return Ok(lock);
        }
        self.watcher.iter().for_each(|watcher| drop(watcher.checked.send_replace(Checked::Elsewhere)));
        locks.ownership().await
    }
}
