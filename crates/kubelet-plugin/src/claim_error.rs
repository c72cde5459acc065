//! Why a claim could not be read or updated.

/// Why a claim's allocation could not be read, or its status written.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ClaimError {
    /// The API server has no claim of that name.
    #[error("the claim does not exist; create it, or delete the pod")]
    Missing,
    /// The name now belongs to another claim, which has this UID.
    #[error("the claim was deleted and recreated with UID {0}; recreate the pod")]
    Recreated(String),
    /// The scheduler has not allocated the claim.
    #[error("the claim is not allocated; let the scheduler place the pod, without setting its nodeName")]
    Unallocated,
    /// The API server rejected the request, for this reason.
    #[error("the API server refused a request for the claim: {0}; check the plugin's RBAC")]
    Refused(String),
    /// The API server did not answer, for this reason. The claim may or may not exist.
    #[error("cannot reach the API server for the claim: {0}; a later attempt may succeed")]
    Unreachable(String),
}

impl ClaimError {
    /// Whether the same call may succeed later with no change to the claim or to RBAC.
    pub fn is_retryable(&self) -> bool {
        matches!(self, Self::Unreachable(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_messages_suit_a_write_as_well_as_a_read() {
        for error in [ClaimError::Refused("why".into()), ClaimError::Unreachable("why".into())] {
            let message = error.to_string();
            assert!(!["show", "read", "kubelet"].iter().any(|word| message.contains(word)), "{message}");
        }
    }
}
