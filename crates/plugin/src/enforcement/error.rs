//! Errors in keeping the device rules up to date.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Rules(#[from] device_cgroup::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Spec(#[from] prepare::Error),
    #[error(transparent)]
    Hook(#[from] driver_volume::StoreError),
    #[error("{0}")]
    NoHook(String),
    #[error("the plugin is in no pod's cgroup; run it as a pod, with the host's root at --host-root")]
    NotInAPod,
    #[error("cannot read claim {0}, so its pod's devices are not known: {1}")]
    UnknownClaim(String, String),
    #[error("no CDI spec has {device} of claim {claim}; bring that GPU back, or end the claim's pods")]
    UnknownDevice { device: String, claim: String },
}

impl Error {
    /// Whether the error is permanent, so that a retry can't help.
    pub fn is_final(&self) -> bool {
        matches!(self, Self::NotInAPod | Self::Rules(device_cgroup::Error::Unavailable(_)))
    }
}
