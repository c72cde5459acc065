//! Whether a job on this node depends on `nvidia-imex`, which must then not be stopped.

use std::io::ErrorKind;
use std::sync::Arc;

use process::Fatal;
use store::Lock;

use super::context::Context;
use crate::pod_replacement::Daemons;

#[derive(Clone)]
pub struct Jobs(pub Arc<Context>);

impl Jobs {
    /// Whether a claim for a domain, or for a channel of a pool, is prepared.
    fn exist(&self) -> Result<bool, store::Error> {
        let (settings, boot_id) = (&self.0.settings, self.0.boot_id());
        let uids = match settings.gpu_store.claims.uids() {
            Err(store::Error::Io(_, cause)) if cause.kind() == ErrorKind::NotFound => Vec::new(),
            other => other?,
        };
        for uid in uids {
            let record = settings.gpu_store.claims.read(&uid)?;
            if record
                .is_some_and(|own| own.salvaged || own.boot_id == boot_id && own.channels().next().is_some())
            {
                return Ok(true);
            }
        }
        Ok(settings.claims.of_boot(&boot_id)?.iter().any(|claim| claim.has_channels()))
    }
}

impl Daemons for Jobs {
    const NAMES: (&str, &str) = ("IMEX pod", "ImexPod");
    const CHECKSUM: &str = "checksum/imex-pod";
    type Lock = Lock;

    fn is_idle(&self) -> bool {
        self.exist().is_ok_and(|exist| !exist)
    }

    fn lock_if_idle(&self) -> Result<Option<Lock>, Fatal> {
        // The lock holds up prepares, so a busy node does not take it.
        let lock = self.is_idle().then(|| self.0.settings.imex.lock_for_a_change()).transpose()?;
        Ok(lock.flatten().filter(|_| self.is_idle()))
    }

    fn retire(&self, pod: &str) -> Result<(), Fatal> {
        Ok(self.0.settings.imex.retire(pod)?)
    }

    fn is_supervised(&self) -> Result<bool, Fatal> {
        Ok(self.0.settings.imex.is_supervised()?)
    }
}
