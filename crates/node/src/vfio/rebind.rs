//! Binds, unbinds and resets PCI devices through sysfs.
//!
//! The kernel makes an unbind wait until the device's last user is gone, and no signal ends that wait. So a child
//! process makes each write, and keeps the device's lock until the write returns, even if the plugin dies.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use backon::{BlockingRetryable, ConstantBuilder};
use model::vfio::Function;
use nvidia::{Kernel, PciAddress, PciDriver};
use process::child::{self, Overdue};
use rustix::io::Errno;

use super::module;
use crate::host::Host;

/// Two seconds, in which a killed plugin's last write usually ends.
const LOCK_RETRIES: ConstantBuilder =
    ConstantBuilder::new().with_delay(Duration::from_millis(20)).with_max_times(100);

#[derive(Debug, thiserror::Error)]
pub enum RebindError {
    #[error("the kernel has not finished {0}")]
    Stuck(String),
    #[error("the kernel has not finished an earlier unbind or bind of {0}")]
    StillStuck(PciAddress),
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone)]
pub struct Rebinder {
    pub host: Host,
    pub locks: PathBuf,
}

/// A GPU and its other functions, which nothing else is rebinding.
pub struct LockedDevice {
    kernel: Kernel,
    limit: Duration,
    lock: File,
}

impl Rebinder {
    pub fn lock(&self, gpu: PciAddress) -> Result<LockedDevice, RebindError> {
        let path = self.locks.join(format!("pci-{gpu}"));
        let lock = File::options().create(true).append(true).open(&path);
        let lock =
            lock.map_err(|cause| RebindError::Failed(format!("cannot open {}: {cause}", path.display())))?;
        let locked = (|| lock.try_lock()).retry(LOCK_RETRIES).sleep(std::thread::sleep).call();
        locked.map_err(|_| RebindError::StillStuck(gpu))?;
        Ok(LockedDevice { kernel: self.host.kernel(), limit: self.host.nvml_timeout, lock })
    }

    /// Loads the function's VFIO driver if necessary, and returns that driver's name.
    pub fn vfio_driver(&self, function: PciAddress) -> Result<String, RebindError> {
        module::load(&self.host, function).map_err(RebindError::Failed)
    }
}

impl LockedDevice {
    /// Keeps every other driver off the function. An empty name lifts that.
    pub fn set_override(&self, function: PciAddress, driver: &str) -> Result<(), RebindError> {
        self.write(
            &format!("devices/{function}/driver_override"),
            driver,
            format!("the override of {function}"),
        )
    }

    pub fn unbind(&self, function: PciAddress) -> Result<(), RebindError> {
        let Some(driver) = self.kernel.pci_driver(function) else { return Ok(()) };
        let action = format!("the unbind of {function} from {}", driver.name());
        self.write(&format!("drivers/{}/unbind", driver.name()), &function.to_string(), action)
    }

    /// Binds a function that has no driver, and leaves the override in place.
    pub fn bind(&self, function: PciAddress, driver: &str) -> Result<(), RebindError> {
        let action = format!("the bind of {function} to {driver}");
        self.write(&format!("drivers/{driver}/bind"), &function.to_string(), action.clone())?;
        let is_bound = self.kernel.pci_driver(function).as_ref().map(PciDriver::name) == Some(driver);
        is_bound.then_some(()).ok_or(RebindError::Failed(format!("{action} has had no effect; see `dmesg`")))
    }

    /// Lets the kernel choose the function's driver.
    pub fn probe(&self, function: PciAddress) -> Result<(), RebindError> {
        self.write("drivers_probe", &function.to_string(), format!("the probe of {function}"))
    }

    /// Returns false if the kernel has no way to reset the function alone.
    pub fn reset(&self, function: PciAddress) -> Result<bool, RebindError> {
        let file = format!("devices/{function}/reset");
        match self.try_write(&file, "1") {
            // A card's first function has the file even if the reset of its bus would hit the other functions.
            Err(cause) if [Errno::NOENT, Errno::NOTTY].map(Some).contains(&Errno::from_io_error(&cause)) => {
                Ok(false)
            }
            outcome => outcome.map(|()| true).map_err(during(format!("the reset of {function}"))),
        }
    }

    fn write(&self, file: &str, text: &str, action: String) -> Result<(), RebindError> {
        self.try_write(file, text).map_err(during(action))
    }

    fn try_write(&self, file: &str, text: &str) -> io::Result<()> {
        let mut command = Command::new(process::THIS_PROGRAM);
        command.args(["write-to-sysfs", "--"]).arg(self.kernel.pci_directory().join(file)).arg(text);
        let output = child::run(command.stdin(self.lock.try_clone()?), self.limit, Overdue::Leave)?;
        match output.lines().last().and_then(|line| line.parse().ok()) {
            Some(0) => Ok(()),
            Some(errno) => Err(io::Error::from_raw_os_error(errno)),
            None => Err(io::Error::other(output)),
        }
    }
}

fn during(action: String) -> impl FnOnce(io::Error) -> RebindError {
    move |cause| match cause.kind() {
        ErrorKind::TimedOut if cause.raw_os_error().is_none() => RebindError::Stuck(action),
        _ => RebindError::Failed(format!("{action} has failed: {cause}")),
    }
}

/// The child's part. Returns the line to print, which is the write's errno. The newline makes even an empty text a write.
pub fn write_to_sysfs(file: &Path, text: &str) -> String {
    let written = File::options()
        .write(true)
        .open(file)
        .and_then(|mut file| file.write_all(format!("{text}\n").as_bytes()));
    written.map_or_else(
        |cause| cause.raw_os_error().map_or(cause.to_string(), |errno| errno.to_string()),
        |()| "0".into(),
    ) + "\n"
}

/// Where a GPU's functions go if nobody noted their drivers: the GPU to NVIDIA's driver if that is loaded, and the other
/// functions wherever the kernel chooses.
pub fn assumed_functions(kernel: &Kernel, gpu: PciAddress) -> Vec<Function> {
    let group = kernel.pci_details(gpu).and_then(|details| details.group);
    let function = |address| {
        let driver = match kernel.registered_pci_driver("nvidia") {
            Some(nvidia) => (address == gpu).then_some(nvidia),
            None => kernel
                .pci_driver(address)
                .map(|driver| driver.name().into())
                .or(kernel.registered_pci_driver("vfio-pci")),
        };
        Function { address, driver, driver_override: String::new() }
    };
    group.map_or(vec![gpu], |group| group.functions).into_iter().map(function).collect()
}
