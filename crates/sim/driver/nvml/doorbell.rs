//! Sleeps until the node's state changes, so that waiting for an event costs no CPU time.

use std::ffi::{CString, c_char, c_int, c_short, c_ulong};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use crate::model::state::DIRECTORY;

const CLOSE_ON_EXEC: c_int = 0o2_000_000;
const NON_BLOCKING: c_int = 0o4000;
const MOVED_TO: u32 = 0x80;
const READABLE: c_short = 0x1;
/// Where there is no inotify to be had.
const POLL: Duration = Duration::from_millis(100);

#[repr(C)]
struct PollFd {
    descriptor: c_int,
    wanted: c_short,
    found: c_short,
}

unsafe extern "C" {
    fn inotify_init1(flags: c_int) -> c_int;
    fn inotify_add_watch(inotify: c_int, path: *const c_char, mask: u32) -> c_int;
    fn poll(descriptors: *mut PollFd, count: c_ulong, milliseconds: c_int) -> c_int;
}

pub struct Doorbell(Option<File>);

impl Doorbell {
    pub fn of(root: Option<&Path>) -> Self {
        let watch = || {
            let path = CString::new(root?.join(DIRECTORY).as_os_str().as_bytes()).ok()?;
            // SAFETY: the descriptor is new and so has no other owner, and the path outlives the call.
            unsafe {
                let descriptor = inotify_init1(CLOSE_ON_EXEC | NON_BLOCKING);
                let inotify = (descriptor >= 0).then(|| File::from_raw_fd(descriptor))?;
                (inotify_add_watch(descriptor, path.as_ptr(), MOVED_TO) >= 0).then_some(inotify)
            }
        };
        Self(watch())
    }

    /// It may return early.
    pub fn wait(&self, limit: Duration) {
        let Some(mut inotify) = self.0.as_ref() else { return std::thread::sleep(limit.min(POLL)) };
        let mut entry = PollFd { descriptor: inotify.as_raw_fd(), wanted: READABLE, found: 0 };
        // SAFETY: there is one entry, and it outlives the call.
        unsafe { poll(&raw mut entry, 1, (limit.as_millis() + 1).try_into().unwrap_or(c_int::MAX)) };
        let _ = inotify.read(&mut [0; 4096]);
    }
}
