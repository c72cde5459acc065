//! Our program among those of a cgroup: finding, replacing and detaching it.

use std::fs::File;
use std::io;

use crate::sys::Program;
use crate::{Cgroup, Error, Mode, Unavailable};

/// Every release's program has a name that starts so.
const NAME_PREFIX: &str = "gpu_dra_";
const LOAD_ATTEMPTS: usize = 5;
const LOG_BYTES: usize = 1 << 20;

/// The name carries the mode, so the two change together.
fn name_of(mode: Mode) -> &'static str {
    match mode {
        Mode::Audit => "gpu_dra_audit",
        Mode::Enforce => "gpu_dra_enforce",
    }
}

/// An open cgroup.
pub(crate) struct Site<'a> {
    cgroup: &'a Cgroup,
    directory: File,
}

/// A program of ours that was found attached. Its maps live at least as long as this.
pub(crate) struct Attached {
    program: Program,
    /// `None` for one that only a later release knows.
    pub(crate) mode: Option<Mode>,
    pub(crate) maps: Vec<u32>,
}

impl<'a> Site<'a> {
    pub(crate) fn for_reading(cgroup: &'a Cgroup) -> Result<Self, Error> {
        Ok(Self { cgroup, directory: cgroup.open()? })
    }

    /// Takes turns with other processes, or two might each attach a program with maps of its own.
    pub(crate) fn for_changing(cgroup: &'a Cgroup) -> Result<Self, Error> {
        let site = Self::for_reading(cgroup)?;
        site.directory.lock().map_err(Error::of_file("lock", cgroup.path()))?;
        Ok(site)
    }

    pub(crate) fn attached(&self) -> Result<Option<Attached>, Error> {
        self.search().map_err(|cause| match cause.raw_os_error() {
            Some(libc::EINVAL) => Unavailable::Unsupported("cgroups take no programs".into()).into(),
            _ => Error::of_bpf("list the device programs of", self.cgroup.path())(cause),
        })
    }

    fn search(&self) -> io::Result<Option<Attached>> {
        'listing: loop {
            for id in Program::attached_to(&self.directory)? {
                // It was detached just now, and ours may have taken its place.
                let Some(program) = Program::open(id)? else { continue 'listing };
                let (name, maps) = program.describe()?;
                if name.starts_with(NAME_PREFIX) {
                    let mode = [Mode::Audit, Mode::Enforce].into_iter().find(|mode| name_of(*mode) == name);
                    return Ok(Some(Attached { program, mode, maps }));
                }
            }
            return Ok(None);
        }
    }

    /// Each access is judged either by `old` or by the new program.
    pub(crate) fn attach(&self, mode: Mode, code: &[[u8; 8]], old: Option<&Attached>) -> Result<(), Error> {
        let (program, path) = (self.load(name_of(mode), code)?, self.cgroup.path());
        program.attach(&self.directory, old.map(|old| &old.program)).map_err(|cause| {
            match cause.raw_os_error() {
                // Loading took the same privileges, so it is not for lack of those.
                Some(libc::EPERM) => Error::Exclusive(path.into()),
                _ => Error::of_bpf("attach the device program to", path)(cause),
            }
        })
    }

    pub(crate) fn detach(&self, attached: &Attached) -> Result<(), Error> {
        let failed = Error::of_bpf("detach the device program from", self.cgroup.path());
        attached.program.detach(&self.directory).map_err(failed)
    }

    fn load(&self, name: &str, code: &[[u8; 8]]) -> Result<Program, Error> {
        let mut result = Program::load(name, code, None);
        // A signal makes the verifier give up.
        for _ in 1..LOAD_ATTEMPTS {
            if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                result = Program::load(name, code, None);
            }
        }
        result.or_else(|cause| {
            let mut log = vec![0; LOG_BYTES];
            Program::load(name, code, Some(&mut log)).map_err(|_| self.explain(cause, &log))
        })
    }

    fn explain(&self, cause: io::Error, log: &[u8]) -> Error {
        let log = String::from_utf8_lossy(log.split(|byte| *byte == 0).next().unwrap_or_default());
        match log.lines().rfind(|line| !line.is_empty() && !line.starts_with("processed ")) {
            None => Error::of_bpf("load the device program for", self.cgroup.path())(cause),
            Some(line) if line.contains("unknown func") || line.contains("invalid func") => {
                Unavailable::Unsupported(line.into()).into()
            }
            Some(line) => Error::Refused { cause, log: line.into() },
        }
    }
}
