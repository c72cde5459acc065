//! What the commands that change GPUs share: choosing GPUs, and the real program's exit codes.

use std::process::ExitCode;

use crate::nvml::Nvml;

/// An exit code and its message.
pub struct Failure(pub u8, pub String);

pub fn exit_code(outcome: Result<(), Failure>) -> ExitCode {
    outcome.map_or_else(
        |Failure(code, message)| {
            println!("{message}");
            code.into()
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Starts NVML, and returns the index and the handle of each GPU that `ids` names. Without `ids`, that is every GPU.
pub fn open(ids: Option<&str>) -> Result<(Nvml, Vec<(usize, usize)>), Failure> {
    let nvml = Nvml::start().map_err(|cause| Failure(9, format!("Failed to initialize NVML: {cause}")))?;
    match chosen(&nvml, ids) {
        gpus if gpus.is_empty() => Err(Failure(6, "Failed to find any matching devices".into())),
        gpus => Ok((nvml, gpus)),
    }
}

/// A lost GPU is left out.
fn chosen(nvml: &Nvml, ids: Option<&str>) -> Vec<(usize, usize)> {
    let count = nvml.get(c"nvmlDeviceGetCount_v2", 0u32, |count| [count, 0, 0]).unwrap_or(0) as usize;
    let open =
        |index| Some((index, nvml.get(c"nvmlDeviceGetHandleByIndex_v2", 0, |gpu| [index, gpu, 0]).ok()?));
    let is_named = |gpu, id: &str| {
        ["index", "uuid", "pci.bus_id"].iter().any(|field| nvml.field(field, gpu).is_ok_and(|own| own == id))
    };
    let is_chosen =
        |(_, gpu): &(usize, usize)| ids.is_none_or(|ids| ids.split(',').any(|id| is_named(*gpu, id)));
    (0..count).filter_map(open).filter(is_chosen).collect()
}
