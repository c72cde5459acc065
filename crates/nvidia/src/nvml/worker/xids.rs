//! Collects XID events, in the worker. nvml-wrapper's events lack the instance, so these calls are raw.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{nvmlEventData_t, nvmlEventSet_t};

use super::errors::describe;
use crate::nvml::protocol::XidFacts;

const XID_EVENTS: u64 = 0x8;
/// The events "GPU unavailable" and "recovery action changed", from driver 565 on. They carry no data, and
/// only trigger a probe.
const RECOVERY_EVENTS: u64 = 0x4000 | 0x8000;
const WHOLE_GPU: u32 = u32::MAX;
const WAIT_MILLISECONDS: u32 = 5000;
const STUCK_WAIT_LIMIT: Duration = Duration::from_secs(20);
/// An XID storm repeats a few codes, so dropping the events past this limit loses little.
const MAX_QUEUED: usize = 1024;

/// NVML's event set, which is never freed.
#[derive(Clone, Copy)]
struct EventSet(nvmlEventSet_t);

// SAFETY: NVML is thread-safe, and the handle stays valid for the life of the process.
unsafe impl Send for EventSet {}
// SAFETY: as above.
unsafe impl Sync for EventSet {}

/// Waits for NVML events on a dedicated thread, so that `take` can't hang and no event is lost to a timeout.
pub(super) struct Listener {
    set: EventSet,
    queue: Mutex<Queue>,
    changed: Condvar,
}

struct Queue {
    /// Each GPU's index by its handle, because a lost GPU can no longer be asked for its identity.
    indexes: HashMap<usize, u32>,
    xids: Vec<XidFacts>,
    /// Whether any event has come since the last `take`.
    has_event: bool,
    failure: Option<String>,
    /// Counts the calls to `take`. A new call ends the wait of the previous call.
    takes: u64,
    returned_at: Instant,
}

impl Listener {
    pub(super) fn start(nvml: &'static Nvml) -> Result<Arc<Self>, String> {
        let create = || {
            let (call, mut set) = (nvml_sym(nvml.lib().nvmlEventSetCreate.as_ref())?, std::ptr::null_mut());
            // SAFETY: the call writes one handle.
            nvml_try(unsafe { call(&raw mut set) }).map(|()| EventSet(set))
        };
        let queue = Queue {
            indexes: HashMap::new(),
            xids: Vec::new(),
            has_event: false,
            failure: None,
            takes: 0,
            returned_at: Instant::now(),
        };
        let listener = Arc::new(Self {
            set: create().map_err(|error| describe("nvmlEventSetCreate", &error))?,
            queue: Mutex::new(queue),
            changed: Condvar::new(),
        });
        let shared = listener.clone();
        std::thread::Builder::new().spawn(move || shared.listen(nvml)).map_err(|error| error.to_string())?;
        Ok(listener)
    }

    pub(super) fn subscribe(&self, gpu: &Device<'_>, index: u32) -> Result<(), String> {
        // SAFETY: the handle is only compared, and passed back to NVML while `gpu` is live.
        let handle = unsafe { gpu.handle() };
        self.queue().indexes.insert(handle.addr(), index);
        let mut supported = 0;
        if let Ok(call) = &gpu.nvml().lib().nvmlDeviceGetSupportedEventTypes {
            // SAFETY: the handle is live, and the call writes one mask.
            unsafe { call(handle, &raw mut supported) };
        }
        let kinds = XID_EVENTS | supported & RECOVERY_EVENTS;
        nvml_sym(gpu.nvml().lib().nvmlDeviceRegisterEvents.as_ref())
            // SAFETY: both handles are live.
            .and_then(|call| nvml_try(unsafe { call(handle, kinds, self.set.0) }))
            .map_err(|error| describe("nvmlDeviceRegisterEvents", &error))
    }

    pub(super) fn take(&self, wait: Duration) -> Result<Vec<XidFacts>, String> {
        let mut queue = self.queue();
        queue.takes += 1;
        let own = queue.takes;
        self.changed.notify_all();
        let waited =
            self.changed.wait_timeout_while(queue, wait, |queue| !queue.has_event && queue.takes == own);
        let mut queue = waited.unwrap_or_else(PoisonError::into_inner).0;
        queue.has_event = false;
        match &queue.failure {
            _ if !queue.xids.is_empty() => Ok(std::mem::take(&mut queue.xids)),
            Some(failure) => Err(failure.clone()),
            None if queue.returned_at.elapsed() > STUCK_WAIT_LIMIT => {
                Err("nvmlEventSetWait_v2 does not return".into())
            }
            None => Ok(Vec::new()),
        }
    }

    fn listen(&self, nvml: &Nvml) {
        loop {
            let event = self.next_event(nvml);
            let mut queue = self.queue();
            (queue.returned_at, queue.failure) = (Instant::now(), None);
            if event.is_ok() {
                queue.has_event = true;
                self.changed.notify_all();
            }
            match event {
                Ok(event) if event.eventType & XID_EVENTS != 0 && queue.xids.len() < MAX_QUEUED => {
                    let (code, instance_id) = (event.eventData, Some(event.gpuInstanceId));
                    let instance_id = instance_id.filter(|id| *id != WHOLE_GPU);
                    let index = queue.indexes.get(&event.device.addr()).copied();
                    queue.xids.extend(index.map(|index| XidFacts { index, code, instance_id }));
                }
                Ok(_) | Err(NvmlError::Timeout) => {}
                Err(error) => {
                    queue.failure = Some(describe("nvmlEventSetWait_v2", &error));
                    drop(queue);
                    std::thread::sleep(Duration::from_secs(1));
                }
            }
        }
    }

    fn next_event(&self, nvml: &Nvml) -> Result<nvmlEventData_t, NvmlError> {
        let (call, mut event) = (nvml_sym(nvml.lib().nvmlEventSetWait_v2.as_ref())?, MaybeUninit::zeroed());
        // SAFETY: the set is live, the call writes one event, and zeros are a valid one.
        unsafe {
            nvml_try(call(self.set.0, event.as_mut_ptr(), WAIT_MILLISECONDS)).map(|()| event.assume_init())
        }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
