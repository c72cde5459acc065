//! The command line. A spec may be older or newer than the hook that it names, so no argument ever
//! changes its meaning, and an unknown one is only a warning.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::{Error, PROGRAM, Warnings};

/// What the hook is asked to do to a container.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
    /// The library volume's path on the host.
    pub volume: PathBuf,
    /// Whether the GPUs can run CUDA's forward-compatibility libraries.
    pub allow_compat: bool,
}

impl Setup {
    /// The arguments for a CDI spec, from `argv[0]` on.
    pub fn to_arguments(&self) -> Vec<String> {
        let fixed = [PROGRAM, "setup", "--volume", &self.volume.to_string_lossy()].map(String::from);
        fixed.into_iter().chain((!self.allow_compat).then(|| "--no-compat".into())).collect()
    }

    /// `None` for a command that only a later release knows.
    pub(crate) fn parse(
        mut arguments: impl Iterator<Item = OsString>,
        warnings: &mut Warnings,
    ) -> Result<Option<Self>, Error> {
        let command = arguments.next().ok_or(Error::Usage("a container runtime runs this program"))?;
        if command != "setup" {
            warnings.0.push(format!("ignoring the unknown command {command:?}"));
            return Ok(None);
        }
        let (mut volume, mut allow_compat) = (None, true);
        while let Some(argument) = arguments.next() {
            match argument.to_str() {
                Some("--volume") => volume = arguments.next().map(PathBuf::from),
                Some("--no-compat") => allow_compat = false,
                _ => warnings.0.push(format!("ignoring the unknown argument {argument:?}")),
            }
        }
        let volume = volume
            .filter(|path| path.is_absolute())
            .ok_or(Error::Usage("--volume needs an absolute path"))?;
        Ok(Some(Self { volume, allow_compat }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(arguments: &[&str]) -> (Result<Option<Setup>, Error>, usize) {
        let mut warnings = Warnings::default();
        (Setup::parse(arguments.iter().map(OsString::from), &mut warnings), warnings.0.len())
    }

    #[test]
    fn the_arguments_in_existing_specs_keep_their_meaning() {
        let released = ["gpu-dra-hook", "setup", "--volume", "/a b", "--no-compat"];
        let setup = Setup { volume: "/a b".into(), allow_compat: false };
        assert_eq!(setup.to_arguments(), released);
        assert_eq!(parse(&released[1..]).0.unwrap(), Some(setup));
    }

    #[test]
    fn what_a_later_release_adds_is_only_a_warning() {
        assert!(matches!(parse(&["setup", "--colour=red", "--volume", "/v"]), (Ok(Some(_)), 1)));
        assert!(matches!(parse(&["paint"]), (Ok(None), 1)));
    }

    #[test]
    fn the_volume_must_be_absolute() {
        assert!(parse(&["setup", "--volume", "here"]).0.is_err());
        assert!(parse(&["setup", "--volume"]).0.is_err());
    }
}
