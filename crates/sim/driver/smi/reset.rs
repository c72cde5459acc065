//! `nvidia-smi -r`. Like the real one, it resets every GPU unless `-i` names some.

use crate::command::{Failure, open};

pub fn run(ids: Option<&str>) -> Result<(), Failure> {
    let (nvml, gpus) = open(ids)?;
    let handles = Vec::from_iter(gpus.iter().map(|(_, handle)| *handle));
    let addresses =
        Vec::from_iter(handles.iter().map(|gpu| nvml.field("pci.bus_id", *gpu).unwrap_or_default()));
    if let Err(cause) = nvml.call(c"nvmlSimReset", [handles.as_ptr().expose_provenance(), handles.len(), 0]) {
        let (code, reason) = match cause.rsplit(' ').next() {
            Some("2") => (255, "Its NVLink peers must be reset with it"),
            Some("3") => (3, "Not Supported"),
            Some("4") => (4, "Insufficient Permissions"),
            Some("19") => (255, "In use by another client"),
            _ => (255, "Unknown Error"),
        };
        let lines = String::from_iter(addresses.iter().map(|address| format!("\n  GPU {address}: {reason}")));
        return Err(Failure(code, format!("The following GPUs could not be reset:{lines}")));
    }
    addresses.iter().for_each(|address| println!("GPU {address} was successfully reset."));
    println!("All done.");
    Ok(())
}
