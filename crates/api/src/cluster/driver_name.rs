//! The name under which a DRA driver registers, publishes its devices and keeps its state.

use std::fmt;

use k8s_openapi::api::resource::v1::{DeviceAllocationResult, DeviceRequestAllocationResult};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverName(pub &'static str);

impl DriverName {
    /// The driver of GPUs, MIG partitions and IMEX pools.
    pub const GPU: Self = Self("gpu.nvidia.com");
    /// The driver of ComputeDomains' channels.
    pub const COMPUTE_DOMAIN: Self = Self("compute-domain.nvidia.com");

    /// This driver's results in an allocation, which may also contain other drivers' results.
    pub fn results_in(
        self,
        allocation: &DeviceAllocationResult,
    ) -> impl Iterator<Item = &DeviceRequestAllocationResult> {
        allocation.results.iter().flatten().filter(move |result| result.driver == self.0)
    }
}

impl fmt::Display for DriverName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}
