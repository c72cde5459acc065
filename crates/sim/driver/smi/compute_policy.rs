//! `nvidia-smi compute-policy`, with the real one's texts and exit codes.

use crate::command::{Failure, open};
use crate::nvml::Nvml;
use crate::usage::USAGE;

const TIME_SLICES: [&str; 4] = ["Default", "Short", "Medium", "Long"];
const RULE: &str = "+-------------------------------------+";

pub fn run(options: &[&str]) -> Result<(), Failure> {
    let invalid = || Failure(2, USAGE.into());
    let (mut ids, mut actions) = (None, Vec::new());
    let mut words = options.iter().flat_map(|option| option.splitn(2, '='));
    while let Some(word) = words.next() {
        match word {
            "-i" | "--id" => ids = Some(words.next().ok_or_else(invalid)?),
            "-l" | "--list" => actions.push(None),
            "--set-timeslice" => {
                let slice = words.next().and_then(|value| value.parse::<usize>().ok());
                actions.push(Some(slice.filter(|slice| *slice < TIME_SLICES.len()).ok_or_else(invalid)?));
            }
            _ => return Err(invalid()),
        }
    }
    let [action] = actions[..] else {
        return Err(Failure(2, "One, and only one, compute-policy command allowed at a time".into()));
    };

    let (nvml, gpus) = open(ids)?;
    match action {
        Some(slice) => gpus.into_iter().try_for_each(|(index, gpu)| set(&nvml, index, gpu, slice)),
        None => list(&nvml, &gpus),
    }
}

fn set(nvml: &Nvml, index: usize, gpu: usize, slice: usize) -> Result<(), Failure> {
    let what = format!("set timeslice policy with value {} for GPU {index}", TIME_SLICES[slice]);
    nvml.call(c"nvmlSimSetTimeSlice", [gpu, slice, 0]).map_err(|cause| failed_to(&what, &cause))?;
    println!("Successfully {what}");
    Ok(())
}

fn list(nvml: &Nvml, gpus: &[(usize, usize)]) -> Result<(), Failure> {
    let mut rows = String::new();
    for &(index, gpu) in gpus {
        let slice = (nvml.get(c"nvmlSimGetTimeSlice", 0u32, |slice| [gpu, slice, 0]))
            .map_err(|cause| failed_to(&format!("get compute policies for GPU {index}"), &cause))?;
        let name = TIME_SLICES.get(slice as usize).unwrap_or(&"Undefined");
        rows += &format!("| {index:3}   Timeslice       {name:14}|\n");
    }
    println!("{RULE}\n| GPU compute policies:               |\n| GPU     Name           Value        |");
    println!("|=====================================|\n{rows}{RULE}");
    Ok(())
}

fn failed_to(what: &str, cause: &str) -> Failure {
    let (code, reason) = match cause.rsplit(' ').next() {
        Some("3") => (3, "Not Supported"),
        Some("4") => (4, "Insufficient Permissions"),
        _ => (255, "Unknown Error"),
    };
    Failure(code, format!("Failed to {what} : {reason}"))
}
