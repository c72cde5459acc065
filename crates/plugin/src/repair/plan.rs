//! What is to be done about the node's faulty GPUs now.

use std::collections::{BTreeMap, BTreeSet};

use model::eviction::EvictionRequest;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// The UUIDs of the GPUs that are withdrawn for a reset, or until a scan has seen them after one.
    pub withdrawn: BTreeSet<String>,
    /// The resets that can start, by the UUID of the GPU that needs one.
    pub jobs: BTreeMap<String, Job>,
    /// Why the node needs a reboot, with one entry for each GPU.
    pub reboots: Vec<String>,
    /// Why GPUs must be replaced.
    pub replacements: Vec<String>,
    pub eviction: Option<EvictionRequest>,
    /// Warnings for the operator. A message is not repeated while it stays in the list.
    pub reports: Vec<String>,
    /// Whether the plan depends on something that no channel announces, such as a holder or the time.
    pub is_waiting: bool,
}

impl Plan {
    /// Carries over what the `last` plan had for a GPU that can't be planned now.
    pub fn keep(&mut self, last: &Self, gpu: &str) {
        self.is_waiting = true;
        self.withdrawn.extend(last.withdrawn.get(gpu).cloned());
        for (causes, earlier) in
            [(&mut self.reboots, &last.reboots), (&mut self.replacements, &last.replacements)]
        {
            if !causes.iter().any(|cause| cause.contains(gpu)) {
                causes.extend(earlier.iter().filter(|cause| cause.contains(gpu)).cloned());
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Job {
    /// Whether a fault calls for the reset.
    pub is_automatic: bool,
    /// The entries of the `reset` annotation that call for it.
    pub requests: Vec<String>,
    /// The UUIDs of the GPUs that must be reset with this one.
    pub peers: Vec<String>,
}

impl Job {
    /// Whether the job resets the GPU. If not, it only restores what an interrupted reset has lost.
    pub fn resets(&self) -> bool {
        self.is_automatic || !self.requests.is_empty()
    }
}
