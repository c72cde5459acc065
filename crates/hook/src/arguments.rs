//! The hook's command line. A CDI spec may come from an older or newer release than the hook, so no argument
//! ever changes its meaning, and an unknown argument is only a warning.

use std::ffi::OsString;
use std::path::PathBuf;

use device_cgroup::Device;

use crate::error::Error;
use crate::names::{PROGRAM, STAGING};
use crate::warnings::Warnings;

/// What the hook is asked to do to a container.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Setup(Setup),
    Mps(Mps),
    Grant(Grant),
    LimitMemory(LimitMemory),
    Refuse(Refuse),
}

impl Action {
    /// `None` for a command that only a later release knows.
    pub(crate) fn parse(
        mut arguments: impl Iterator<Item = OsString>,
        warnings: &mut Warnings,
    ) -> Result<Option<Self>, Error> {
        let command = arguments.next().ok_or(Error::Usage("a container runtime runs this program"))?;
        Ok(match command.to_str() {
            Some("setup") => Some(Self::Setup(Setup::parse(arguments, warnings)?)),
            Some("mps") => {
                arguments.for_each(|argument| warnings.ignore("argument", &argument));
                Some(Self::Mps(Mps))
            }
            Some("grant") => Some(Self::Grant(Grant::parse(arguments, warnings)?)),
            Some("limit-memory") => {
                let mut next = || {
                    arguments.next().ok_or(Error::Usage("limit-memory needs a socket, a claim and a device"))
                };
                let (socket, claim, device) = (next()?.into(), next()?, next()?);
                let [claim, device] = [claim, device].map(|text| text.to_string_lossy().into());
                Some(Self::LimitMemory(LimitMemory { socket, claim, device }))
            }
            Some("refuse") => {
                let reason = arguments.next().ok_or(Error::Usage("refuse needs a reason"))?;
                Some(Self::Refuse(Refuse { reason: reason.to_string_lossy().into() }))
            }
            _ => {
                warnings.ignore("command", &command);
                None
            }
        })
    }
}

/// Makes the image find the library volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
    /// The library volume's path on the host.
    pub volume: PathBuf,
    /// If true, this is a `createRuntime` hook, and the runtime mounts the volume at [`Setup::staged_volume`].
    /// Otherwise it is a `createContainer` hook, and the volume is at [`driver_volume::MOUNT_POINT`].
    pub is_staged: bool,
    /// The container paths of further host files. The runtime mounts each file at [`Setup::staged_file`].
    pub binds: Vec<String>,
    /// Whether the GPUs can run CUDA's forward-compatibility libraries.
    pub allow_compat: bool,
}

impl Setup {
    /// Where the runtime mounts the volume.
    pub fn staged_volume() -> String {
        format!("{STAGING}/driver")
    }

    /// Where the runtime mounts the file that belongs at this absolute path.
    pub fn staged_file(place: &str) -> String {
        format!("{STAGING}/host{place}")
    }

    /// The arguments for a CDI spec, from `argv[0]` on.
    pub fn to_arguments(&self) -> Vec<String> {
        let volume = self.volume.to_string_lossy();
        let mut arguments = vec![PROGRAM, "setup", "--volume", &volume];
        arguments.extend(self.is_staged.then_some("--staged"));
        arguments.extend(self.binds.iter().flat_map(|place| ["--bind", place]));
        arguments.extend((!self.allow_compat).then_some("--no-compat"));
        arguments.into_iter().map(String::from).collect()
    }

    fn parse(mut arguments: impl Iterator<Item = OsString>, warnings: &mut Warnings) -> Result<Self, Error> {
        let (mut volume, mut is_staged, mut binds, mut allow_compat) = (None, false, Vec::new(), true);
        while let Some(argument) = arguments.next() {
            match argument.to_str() {
                Some("--volume") => volume = arguments.next().map(PathBuf::from),
                Some("--staged") => is_staged = true,
                Some("--bind") => {
                    let place = arguments.next().and_then(|place| place.into_string().ok());
                    binds.push(place.ok_or(Error::Usage("--bind needs a path"))?);
                }
                Some("--no-compat") => allow_compat = false,
                _ => warnings.ignore("argument", &argument),
            }
        }
        let volume = volume
            .filter(|path| path.is_absolute())
            .ok_or(Error::Usage("--volume needs an absolute path"))?;
        Ok(Self { volume, is_staged, binds, allow_compat })
    }
}

/// Mounts an MPS daemon's pipes and shared memory where CUDA expects them. Runs as a `createRuntime` hook,
/// and does nothing if the runtime has staged no daemon's directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mps;

impl Mps {
    /// Where the container gets the pipes.
    pub const PIPE_DIRECTORY: &str = "/tmp/nvidia-mps";

    /// Where the runtime mounts a daemon's pipes, and its shared memory.
    pub fn staged(daemon: &str) -> [String; 2] {
        ["pipe", "shm"].map(|name| format!("{STAGING}/mps/{daemon}/{name}"))
    }

    /// The arguments for a CDI spec, from `argv[0]` on.
    pub fn to_arguments(self) -> Vec<String> {
        [PROGRAM, "mps"].map(String::from).into()
    }
}

/// Grants devices to the container's cgroup, if [`device_cgroup::Rules`] are installed. Runs as a
/// `createRuntime` hook. A container may have several of these hooks, and their grants add up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Grant {
    /// The devices to grant. Granting an unguarded device has no effect.
    pub devices: Vec<Device>,
}

impl Grant {
    /// Whether `arguments`, from `argv[0]` on, invoke this command.
    pub fn is_in(arguments: &[String]) -> bool {
        arguments.get(1).is_some_and(|command| command == "grant")
    }

    /// The arguments for a CDI spec, from `argv[0]` on.
    pub fn to_arguments(&self) -> Vec<String> {
        let devices = self.devices.iter().flat_map(|device| ["--device".into(), device.to_string()]);
        [PROGRAM, "grant"].map(String::from).into_iter().chain(devices).collect()
    }

    fn parse(mut arguments: impl Iterator<Item = OsString>, warnings: &mut Warnings) -> Result<Self, Error> {
        let mut devices = Vec::new();
        while let Some(argument) = arguments.next() {
            if argument == "--device" {
                let device = arguments.next().and_then(|text| text.to_str()?.parse().ok());
                devices.push(device.ok_or(Error::Usage("--device needs a device, such as c:195:0"))?);
            } else {
                warnings.ignore("argument", &argument);
            }
        }
        Ok(Self { devices })
    }
}

/// Makes a claim's share of a GPU's memory a hard limit on the container's cgroup. Runs as a `createRuntime` hook.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LimitMemory {
    /// Where the plugin listens for a [`LimitRequest`](crate::LimitRequest).
    pub socket: PathBuf,
    /// The claim's UID.
    pub claim: String,
    /// The device's name.
    pub device: String,
}

impl LimitMemory {
    /// The arguments for a CDI spec, from `argv[0]` on.
    pub fn to_arguments(&self) -> Vec<String> {
        [PROGRAM, "limit-memory", &self.socket.to_string_lossy(), &self.claim, &self.device]
            .map(String::from)
            .into()
    }
}

/// Fails the start of a container whose device is unhealthy. Runs as a `createRuntime` hook.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refuse {
    /// What the user is told.
    pub reason: String,
}

impl Refuse {
    /// Whether `arguments`, from `argv[0]` on, invoke this command.
    pub fn is_in(arguments: &[String]) -> bool {
        arguments.get(1).is_some_and(|command| command == "refuse")
    }

    /// The arguments for a CDI spec, from `argv[0]` on.
    pub fn to_arguments(&self) -> Vec<String> {
        [PROGRAM, "refuse", &self.reason].map(String::from).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(arguments: &[&str]) -> (Result<Option<Action>, Error>, usize) {
        let mut warnings = Warnings::default();
        (Action::parse(arguments.iter().map(OsString::from), &mut warnings), warnings.0.len())
    }

    #[test]
    fn the_arguments_in_existing_specs_keep_their_meaning() {
        let released = ["gpu-dra-hook", "setup", "--volume", "/a b", "--no-compat"];
        let setup = Setup { volume: "/a b".into(), is_staged: false, binds: vec![], allow_compat: false };
        assert_eq!(setup.to_arguments(), released);
        assert_eq!(parse(&released[1..]).0.unwrap(), Some(Action::Setup(setup.clone())));

        let released = ["gpu-dra-hook", "setup", "--volume", "/a b", "--staged", "--bind", "/a/socket"];
        let setup = Setup { is_staged: true, binds: vec!["/a/socket".into()], allow_compat: true, ..setup };
        assert_eq!(setup.to_arguments(), released);
        assert_eq!(parse(&released[1..]).0.unwrap(), Some(Action::Setup(setup)));

        let released = ["gpu-dra-hook", "grant", "--device", "c:195:3", "--device", "c:508:21"];
        let grant = Grant { devices: vec![Device::character(195, 3), Device::character(508, 21)] };
        assert_eq!(grant.to_arguments(), released);
        assert_eq!(parse(&released[1..]).0.unwrap(), Some(Action::Grant(grant)));
    }

    #[test]
    fn what_a_later_release_adds_is_only_a_warning() {
        assert!(matches!(parse(&["setup", "--colour=red", "--volume", "/v"]), (Ok(Some(_)), 1)));
        assert!(matches!(parse(&["grant", "--colour=red", "--device", "c:1:2"]), (Ok(Some(_)), 1)));
        assert!(matches!(parse(&["paint"]), (Ok(None), 1)));
    }

    #[test]
    fn a_device_must_be_well_formed() {
        assert!(parse(&["grant", "--device", "/dev/nvidia0"]).0.is_err());
        assert!(parse(&["grant", "--device"]).0.is_err());
    }

    #[test]
    fn the_volume_must_be_absolute() {
        assert!(parse(&["setup", "--volume", "here"]).0.is_err());
        assert!(parse(&["setup", "--volume"]).0.is_err());
    }
}
