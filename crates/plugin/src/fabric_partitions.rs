//! Follows Fabric Manager, which may start late or restart.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use model::LogOnce;
use prepare::Context;
use process::Fatal;
use tokio::task::spawn_blocking;

/// A prepare does not wait for this, because it asks Fabric Manager itself.
const INTERVAL: Duration = Duration::from_secs(10);

pub async fn follow(context: &Arc<Context>) -> Result<Infallible, Fatal> {
    let (mut buses, mut reported) = (context.buses.clone(), LogOnce::default());
    loop {
        drop(buses.wait_for(|bus| bus.fabric.is_some()).await?);
        let own = context.clone();
        let failure = spawn_blocking(move || prepare::reconcile_fabric(&own)).await?.err();
        let messages = Vec::from_iter(
            failure.map(|cause| format!("claims may not get their fabric partitions: {cause}")),
        );
        reported
            .new_messages(messages)
            .for_each(|message| context.events.warn("FabricManagerFailing", message));
        tokio::time::sleep(INTERVAL).await;
    }
}
