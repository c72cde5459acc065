//! Driver versions, such as `580.95.05`.

use std::cmp::Ordering;
use std::fmt;

use serde::{Deserialize, Serialize};

/// A driver version of two or three numbers. The original text is kept, because file names include its
/// leading zeros.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DriverVersion {
    text: String,
    numbers: Vec<u32>,
}

impl DriverVersion {
    /// Reads a version. Library versions such as `1.1.18` are refused: a driver's major is 100 or more.
    pub fn parse(text: &str) -> Option<Self> {
        let number =
            |part: &str| part.bytes().all(|byte| byte.is_ascii_digit()).then(|| part.parse().ok())?;
        let numbers: Vec<u32> = text.split('.').map(number).collect::<Option<_>>()?;
        (matches!(numbers.len(), 2 | 3) && numbers[0] >= 100).then(|| Self { text: text.into(), numbers })
    }

    /// The version in a name such as `libcuda.so.580.95.05`.
    pub fn of_library(file_name: &str) -> Option<Self> {
        Self::parse(file_name.split_once(".so.")?.1)
    }

    /// The driver branch, such as 580.
    pub fn major(&self) -> u32 {
        self.numbers[0]
    }
}

impl Ord for DriverVersion {
    fn cmp(&self, other: &Self) -> Ordering {
        (&self.numbers, &self.text).cmp(&(&other.numbers, &other.text))
    }
}

impl PartialOrd for DriverVersion {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for DriverVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl std::str::FromStr for DriverVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).ok_or_else(|| format!("{text:?} is not a driver version such as 580.95.05"))
    }
}

impl TryFrom<String> for DriverVersion {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<DriverVersion> for String {
    fn from(version: DriverVersion) -> Self {
        version.text
    }
}
