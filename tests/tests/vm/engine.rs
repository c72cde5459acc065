//! The command lines of Podman and of containerd's `ctr`, for the same container.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

use testkit::stdout_of;

use crate::node::{Node, slice_of_pod};

const IMAGE: &str = "localhost/app:1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    Podman,
    Containerd,
}

/// Each engine with each OCI runtime.
pub const STACKS: [(Engine, &str); 4] = [
    (Engine::Podman, "crun"),
    (Engine::Podman, "runc"),
    (Engine::Containerd, "crun"),
    (Engine::Containerd, "runc"),
];

#[derive(Clone, Copy, Debug)]
pub enum Setting {
    ReadOnly,
    NonRoot,
    UserNamespace,
    Privileged,
    /// A host directory, and its place in the container.
    Mount(&'static str, &'static str),
    Variable(&'static str),
}

/// A container with the node's claim, in a pod's cgroup, that runs a shell script.
pub fn container(
    node: &Node,
    (engine, runtime): (Engine, &str),
    settings: &[Setting],
    script: &str,
) -> Command {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    load_image();
    let (name, slice) = (format!("c{}", COUNT.fetch_add(1, Ordering::Relaxed)), slice_of_pod(1));
    let mut line = match engine {
        Engine::Podman => {
            format!("podman --runtime={runtime} run --rm -i --network=none --cgroup-parent={slice}")
        }
        Engine::Containerd => format!(
            "ctr run --rm --runc-binary={runtime} --runc-systemd-cgroup --cgroup={slice}:cri-containerd:{name}"
        ),
    };
    for setting in settings {
        line += &match (setting, engine) {
            (Setting::ReadOnly, _) => " --read-only".into(),
            (Setting::NonRoot, _) => " --user=1000:1000".into(),
            (Setting::UserNamespace, Engine::Podman) => " --userns=auto".into(),
            (Setting::UserNamespace, _) => {
                " --uidmap=0:3000000:65536 --gidmap=0:3000000:65536 --remap-labels".into()
            }
            (Setting::Privileged, Engine::Podman) => " --privileged".into(),
            (Setting::Privileged, _) => " --privileged --device=/dev/nvidia0".into(),
            (Setting::Mount(from, to), Engine::Podman) => format!(" --volume={from}:{to}"),
            (Setting::Mount(from, to), _) => {
                format!(" --mount=type=bind,src={from},dst={to},options=rbind:rw")
            }
            (Setting::Variable(setting), _) => format!(" --env={setting}"),
        };
    }
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    command.args(words).args(node.cdi_ids.iter().map(|id| format!("--device={id}"))).arg(IMAGE);
    command.args((engine == Engine::Containerd).then_some(name)).args(["/bin/sh", "-ec", script]);
    command
}

/// The line that a script prints before systemd reloads its units, and the one that it prints after that.
pub fn around_a_reload(
    node: &Node,
    stack: (Engine, &str),
    settings: &[Setting],
    script: &str,
) -> [String; 2] {
    let mut command = container(node, stack, settings, &format!("{script}; read -r line; {script}"));
    let mut running = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(running.stdout.take().unwrap()).lines();
    let before = lines.next().unwrap().unwrap();
    stdout_of(Command::new("systemctl").arg("daemon-reload"));
    writeln!(running.stdin.as_ref().unwrap()).unwrap();
    let after = lines.next().unwrap().unwrap();
    assert!(running.wait().unwrap().success());
    [before, after]
}

fn load_image() {
    static LOADED: Once = Once::new();
    let load = format!(
        "systemctl start dbus containerd
         echo app:x:1000:1000::/:/bin/sh >/payload/image/etc/passwd; echo app:x:1000: >/payload/image/etc/group
         tar -C /payload/image -c . | podman import -q --change 'ENV PATH=/usr/bin:/usr/sbin' - {IMAGE}
         podman save -q {IMAGE} | ctr images import --local -"
    );
    LOADED.call_once(|| drop(stdout_of(Command::new("sh").args(["-ec", &load]))));
}
