//! `nvidia-smi -c`, with which the Go driver prepares a GPU for MPS.

use crate::command::{Failure, open};
use crate::usage::USAGE;

pub fn run(ids: &str, mode: &str) -> Result<(), Failure> {
    let number = match mode {
        "0" | "DEFAULT" => 0,
        "2" | "PROHIBITED" => 2,
        "3" | "EXCLUSIVE_PROCESS" => 3,
        _ => return Err(Failure(2, USAGE.into())),
    };
    let (nvml, gpus) = open(Some(ids))?;
    let set = |(_, gpu)| nvml.call(c"nvmlDeviceSetComputeMode", [gpu, number, 0]);
    gpus.into_iter().try_for_each(set).map_err(|cause| Failure(255, cause))
}
