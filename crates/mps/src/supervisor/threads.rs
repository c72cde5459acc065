//! Starts the supervisor's threads, so that none can die unnoticed.

use std::io;

/// A panic in `work` ends the process, so that the next supervisor starts the daemons again. Otherwise a daemon
/// would stay without its thread.
pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let guarded = move || {
        let _guard = ExitOnPanic;
        work();
    };
    std::thread::Builder::new().spawn(guarded).map(drop)
}

struct ExitOnPanic;

impl Drop for ExitOnPanic {
    fn drop(&mut self) {
        if std::thread::panicking() {
            tracing::error!("a thread of the MPS supervisor has hit a bug, so the process ends");
            std::process::exit(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::time::Duration;

    const IS_CHILD: &str = "MPS_TEST_PANICS";

    #[test]
    fn a_panic_in_a_thread_ends_the_process() {
        if std::env::var_os(IS_CHILD).is_some() {
            super::spawn(|| panic!("a bug")).unwrap();
            std::thread::sleep(Duration::from_secs(30));
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.arg("a_panic_in_a_thread_ends_the_process").env(IS_CHILD, "1");
        assert_eq!(child.output().unwrap().status.code(), Some(1));
    }
}
