//! Finds, replaces and detaches this crate's program among a cgroup's device programs.

use std::fs::File;
use std::io;

use crate::sys::Program;
use crate::{Cgroup, Error, Mode, Unavailable};

/// Every release names its program with this prefix.
const NAME_PREFIX: &str = "gpu_dra_";
const LOAD_ATTEMPTS: usize = 5;
const LOG_BYTES: usize = 1 << 20;

/// The mode is part of the program's name, so that replacing the program changes both at once.
fn name_of(mode: Mode) -> &'static str {
    match mode {
        Mode::Audit => "gpu_dra_audit",
        Mode::Enforce => "gpu_dra_enforce",
    }
}

/// An open cgroup.
pub(crate) struct OpenCgroup<'a> {
    cgroup: &'a Cgroup,
    directory: File,
}

/// An attached program of this crate. Holding this value keeps the program's maps alive.
pub(crate) struct Attached {
    program: Program,
    /// `None` if a later release attached the program in a mode that this release does not know.
    pub(crate) mode: Option<Mode>,
    pub(crate) maps: Vec<u32>,
}

impl<'a> OpenCgroup<'a> {
    pub(crate) fn for_reading(cgroup: &'a Cgroup) -> Result<Self, Error> {
        Ok(Self { cgroup, directory: cgroup.open()? })
    }

    /// Locks the cgroup, so that two processes cannot each attach a program with separate maps.
    pub(crate) fn for_changing(cgroup: &'a Cgroup) -> Result<Self, Error> {
        let opened = Self::for_reading(cgroup)?;
        opened.directory.lock().map_err(Error::of_file("lock", cgroup.path()))?;
        Ok(opened)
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
                // The program was detached after the listing. Ours may have replaced it, so list again.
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

    /// Attaches a new program, replacing `old` atomically so that no access goes unchecked.
    pub(crate) fn attach(&self, mode: Mode, code: &[[u8; 8]], old: Option<&Attached>) -> Result<(), Error> {
        let (program, path) = (self.load(name_of(mode), code)?, self.cgroup.path());
        program.attach(&self.directory, old.map(|old| &old.program)).map_err(|cause| {
            match cause.raw_os_error() {
                // Loading needs the same privileges and succeeded, so `EPERM` here means an exclusive
                // program.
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
        // The verifier fails with `EAGAIN` when a signal interrupts it.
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
