//! What every call goes through: the node's state as it is now, and the faults in it.

use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::abi::{Device, Error, Result};
use crate::latency;
use crate::model::identity::View;
use crate::model::profile::Profile;
use crate::model::state::{Effect, Gpu, HANGING, State, unversioned};

const POLL: Duration = Duration::from_millis(20);

/// How many initialisations have not been shut down.
pub static USERS: AtomicU32 = AtomicU32::new(0);

/// Exports each function under its own name. Its body gets a [`Call`], and its result becomes the return code.
macro_rules! export {
    ($(fn $name:ident($call:ident $(, $argument:ident: $type:ty)* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> u32 {
            let run = |$call: $crate::call::Call| -> $crate::abi::Result { $body };
            run($crate::call::Call(stringify!($name))).map_or_else(|error| error as u32, |()| 0)
        }
    )*};
}

/// A call, by its function's name.
pub struct Call(pub &'static str);

impl Call {
    /// The node, for a call that needs no initialisation.
    pub fn view(&self, gpu: Option<usize>) -> Result<View> {
        let (mut has_waited, mut is_hanging) = (false, false);
        loop {
            let view = View::now().ok_or(Error::DriverNotLoaded)?;
            let mut faults = view.state.faults.iter().rev().filter(|fault| fault.call == unversioned(self.0));
            match faults.find(|fault| fault.gpu.is_none() || fault.gpu == gpu).map(|fault| fault.effect) {
                Some(Effect::NotSupported) => return Err(Error::NotSupported),
                Some(Effect::Unknown) => return Err(Error::Unknown),
                Some(Effect::Hang) => {
                    // Tells a test that the call has been reached.
                    if let Some(root) = view.root.filter(|_| !std::mem::replace(&mut is_hanging, true)) {
                        let file = File::options().create(true).append(true).open(root.join(HANGING));
                        let _ = file.and_then(|mut file| file.write_all(format!("{}\n", self.0).as_bytes()));
                    }
                    std::thread::sleep(POLL);
                }
                Some(Effect::Delay(milliseconds)) if !has_waited => {
                    std::thread::sleep(Duration::from_millis(milliseconds.into()));
                    has_waited = true;
                }
                _ if gpu.is_some_and(|gpu| latency::wait_for_change(&view, gpu)) => {}
                Some(Effect::Delay(_)) | None => return Ok(view),
            }
        }
    }

    /// The node, for a call about no GPU in particular.
    pub fn node(&self) -> Result<View> {
        initialised()?;
        self.view(None)
    }

    /// The node, for a call about one of its GPUs.
    pub fn node_of(&self, device: Device) -> Result<View> {
        initialised()?;
        let view = self.view(Some(device.index()))?;
        let gpu = view.state.gpus.get(device.index()).ok_or(Error::InvalidArgument)?;
        if gpu.lost || !gpu.is_listed() { Err(Error::GpuIsLost) } else { Ok(view) }
    }

    pub fn gpu(&self, device: Device) -> Result<Gpu> {
        Ok(self.node_of(device)?.state.gpus[device.index()].clone())
    }

    /// Changes a whole GPU. A workload's container may not.
    pub fn set(&self, device: Device, change: impl FnOnce(&mut Gpu)) -> Result {
        let root = self.node_of(device)?.root.ok_or(Error::NoPermission)?;
        if device.instance_id().is_ok() {
            return Err(Error::InvalidArgument);
        }
        State::update(&root, |state| change(&mut state.gpus[device.index()])).or(Err(Error::NoPermission))
    }

    pub fn profile(&self, device: Device) -> Result<&'static Profile> {
        Ok(self.node_of(device)?.state.gpus[device.index()].profile)
    }
}

fn initialised() -> Result {
    if USERS.load(Ordering::SeqCst) == 0 { Err(Error::Uninitialized) } else { Ok(()) }
}
