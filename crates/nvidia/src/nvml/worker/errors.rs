//! What NVML's errors mean to the worker.

use nvml_wrapper::error::NvmlError;

/// Adds the NVML function's name to an error.
pub(super) fn named<T>(call: &str, answer: Result<T, NvmlError>) -> Result<T, String> {
    answer.map_err(|error| describe(call, &error))
}

/// The message for a failed call. Spells out the newer error codes, which nvml-wrapper does not know.
pub(super) fn describe(call: &str, error: &NvmlError) -> String {
    let NvmlError::UnexpectedVariant(code) = error else { return format!("{call}: {error}") };
    let meaning = match code {
        23 => "the GPU has too few free resources",
        24 => "that clock frequency is not supported",
        25 => "the driver does not know this version of the call",
        26 => "the driver has deprecated the call",
        27 => "the system is not ready",
        28 => "no GPU was found",
        29 => "the GPU is not in a state that allows it",
        _ => "an error or a value that this release does not know",
    };
    format!("{call}: {meaning} (NVML's code {code})")
}

/// `None` for a profile, a link or a feature that this card lacks.
pub(super) fn if_supported<T>(call: &str, answer: Result<T, NvmlError>) -> Result<Option<T>, String> {
    match answer {
        Err(error) if is_unsupported(&error) || matches!(error, NvmlError::InvalidArg) => Ok(None),
        other => named(call, other).map(Some),
    }
}

/// Like [`if_supported`], for a change. There an invalid argument is a failure.
pub(super) fn if_changeable(call: &str, answer: Result<(), NvmlError>) -> Result<Option<()>, String> {
    match answer {
        Err(error) if is_unsupported(&error) => Ok(None),
        other => named(call, other).map(Some),
    }
}

pub(super) fn is_unsupported(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NotSupported | NvmlError::FunctionNotFound | NvmlError::FailedToLoadSymbol(_))
}
