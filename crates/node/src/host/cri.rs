//! Whether the kubelet's containerd has CDI on. With it off, pods start without their GPUs and without an error.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use driver_volume::Stamp;
use kubelet_plugin::RuntimeStatus;
use tokio::sync::Mutex;
use tokio::time::error::Elapsed;

use super::settings::Host;

/// The names of containerd's socket. Older Bottlerocket uses the second. CRI-O is not asked, as it can't turn CDI off.
const SOCKET_NAMES: [&str; 2] = ["containerd.sock", "dockershim.sock"];
const MAX_SOCKETS: usize = 8;
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// How long any result other than "on" is cached.
const RETRY: Duration = Duration::from_secs(5);

/// A runtime's definite answer to whether CDI is on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cdi {
    On,
    Off { cause: String, fix: &'static str },
}

impl Cdi {
    /// Asks the containerd that runs the node's pods. The kubelet's flags can't be used to find the socket, because the
    /// kubelet may be part of another program, as in k3s. The sockets are added to `stamp`, since a restart replaces
    /// them.
    ///
    /// Fails if there is no definite answer and a containerd that might run the pods timed out.
    pub async fn ask(node: &Host, stamp: &mut Stamp) -> Result<Option<Self>, Elapsed> {
        let table = std::fs::read(node.through_host_root("/proc/1/net/unix".as_ref())).unwrap_or_default();
        let sockets = Vec::from_iter(
            sockets_in(&String::from_utf8_lossy(&table)).iter().map(|path| node.resolve_on_host(path)),
        );
        sockets.iter().for_each(|socket| stamp.add(socket));
        let asked =
            sockets.iter().map(|socket| tokio::time::timeout(ANSWER_LIMIT, RuntimeStatus::ask(socket)));
        let (answered, silent): (Vec<_>, Vec<_>) =
            futures::future::join_all(asked).await.into_iter().partition(Result::is_ok);
        let runtimes = answered.into_iter().flatten().flatten();
        let answers: Option<Vec<_>> =
            runtimes.filter(|runtime| runtime.has_pods).map(|runtime| Self::of(&runtime)).collect();
        match answers.into_iter().flatten().min_by_key(|answer| *answer != Self::On) {
            None => silent.into_iter().find_map(Result::err).map_or(Ok(None), Err),
            answer => Ok(answer),
        }
    }

    fn of(RuntimeStatus { name, version, config, .. }: &RuntimeStatus) -> Option<Self> {
        let settings =
            serde_json::from_str::<serde_json::Map<_, _>>(config).ok().filter(|_| name == "containerd")?;
        let (state, fix) = match settings.get("enableCDI").and_then(serde_json::Value::as_bool) {
            Some(false) => (
                "CDI is off in",
                "set `enable_cdi = true` in the CRI plugin's section of its config.toml, and restart containerd",
            ),
            None if ["1.5.", "1.6."].iter().any(|old| version.trim_start_matches('v').starts_with(old)) => {
                ("there is no CDI in", "upgrade to containerd 1.7 or later")
            }
            // Later containerd releases no longer have the setting, and always use CDI.
            Some(true) | None => return Some(Self::On),
        };
        Some(Self::Off {
            cause: format!("{state} containerd {version:.40}, so pods would start without their GPUs"),
            fix,
        })
    }
}

/// Finds containerd's sockets in the text of `/proc/net/unix`, whose eighth column is a socket's path.
fn sockets_in(table: &str) -> Vec<PathBuf> {
    let paths = table.lines().filter_map(|line| line.split_whitespace().nth(7)).map(Path::new);
    let named =
        paths.filter(|path| path.is_absolute() && SOCKET_NAMES.iter().any(|name| path.ends_with(name)));
    BTreeSet::from_iter(named).into_iter().take(MAX_SOCKETS).map(PathBuf::from).collect()
}

/// Caches containerd's last answer, so that the check costs a prepare only a `stat`.
pub struct CdiCheck {
    node: Host,
    last: Mutex<Last>,
}

#[derive(Default)]
struct Last {
    /// The last definite answer. It stays valid while a restarting runtime does not answer.
    definite: Option<Cdi>,
    sockets: Stamp,
    asked_at: Option<Instant>,
    was_on: bool,
    was_silent: bool,
}

impl CdiCheck {
    pub fn new(node: Host) -> Self {
        Self { node, last: Mutex::default() }
    }

    /// If CDI is off or containerd does not answer, returns why no claim may be prepared and how to fix it.
    pub async fn refusal(&self) -> Option<String> {
        let mut last = self.last.lock().await;
        if !(last.sockets.is_current()
            && (last.was_on || last.asked_at.is_some_and(|at| at.elapsed() < RETRY)))
        {
            let mut sockets = Stamp::default();
            let answer = Cdi::ask(&self.node, &mut sockets).await;
            let (was_on, was_silent) = (answer == Ok(Some(Cdi::On)), answer.is_err());
            *last = Last {
                definite: answer.unwrap_or_default().or(last.definite.take()),
                sockets,
                asked_at: Some(Instant::now()),
                was_on,
                was_silent,
            };
        }
        let cause = match &last.definite {
            Some(Cdi::Off { cause, fix }) => format!("{cause}; {fix}"),
            None if last.was_silent => "containerd does not answer whether CDI is on".into(),
            _ => return None,
        };
        Some(format!("{cause}. If this is wrong, set the Helm value kubeletPlugin.skipCdiCheck"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn only_containerds_own_sockets_are_asked_and_each_once(directory in "(/[a-z0-9]{1,6}){1,4}", noise in "[^/]{0,60}") {
            let line = |name: &str| format!("0000: 00000002 00000000 00010000 0001 01  1234 {directory}/{name}\n");
            let table = ["containerd.sock.ttrpc", "containerd.sock", "docker.sock", "containerd.sock"].map(line).concat();
            prop_assert_eq!(super::sockets_in(&(table + &noise)), [std::path::PathBuf::from(format!("{directory}/containerd.sock"))]);
        }
    }
}
