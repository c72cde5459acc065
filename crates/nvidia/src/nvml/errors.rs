//! What NVML's errors mean to the worker.

use nvml_wrapper::error::NvmlError;

/// Names the call that failed.
pub(super) fn named<T>(call: &str, answer: Result<T, NvmlError>) -> Result<T, String> {
    answer.map_err(|error| format!("{call}: {error}"))
}

/// `None` for a profile, a link or a feature that this card lacks.
pub(super) fn if_offered<T>(call: &str, answer: Result<T, NvmlError>) -> Result<Option<T>, String> {
    match answer {
        Err(error) if is_unsupported(&error) || matches!(error, NvmlError::InvalidArg) => Ok(None),
        other => named(call, other).map(Some),
    }
}

pub(super) fn is_unsupported(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NotSupported | NvmlError::FunctionNotFound | NvmlError::FailedToLoadSymbol(_))
}
