//! What a search reports besides the driver: missing parts and rejected files.

use std::fmt;
use std::path::PathBuf;

/// A library, program or loader file that the driver needs and lacks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Missing {
    /// Where the volume would have it, such as `lib64/libnvidia-glsi.so.580.95.05`.
    pub library: String,
    /// The library or feature that needs the missing file.
    pub needed_by: String,
}

impl fmt::Display for Missing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} needs {}, which the driver lacks: install the package that has it",
            self.needed_by, self.library
        )
    }
}

/// A directory or file that the search rejected.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// The path inside the root.
    pub path: PathBuf,
    /// Why the search rejected the path.
    pub reason: String,
}

impl Rejection {
    pub(super) fn new(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self { path: path.into(), reason: reason.to_string() }
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.path.display(), self.reason)
    }
}
