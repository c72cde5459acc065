//! The MPS supervisor as root: its mounts and nodes, and NVIDIA's own programs as far as they go without a GPU.

use std::fs;
use std::io::Write;
use std::num::NonZeroU64;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use driver_volume::{Search, Store};
use gpu_sim::{Hardware, Node};
use mps::{DaemonSpec, Device, DeviceNode, Directory, Options, Status};

const PATIENCE: Duration = Duration::from_secs(60);

fn daemon(volume: PathBuf, uuid: &str) -> DaemonSpec {
    DaemonSpec {
        volume,
        devices: vec![Device { uuid: uuid.into(), memory_limit_mib: NonZeroU64::new(1500) }],
        thread_percentage: Some(30),
        multi_user: false,
        shm_mib: NonZeroU64::new(2).unwrap(),
        nodes: vec![DeviceNode { path: "/dev/nvidia-caps/nvidia-cap21".into(), major: 510, minor: 21 }],
    }
}

/// Starts a supervisor that has `root/dev` as its `/dev`.
fn supervised(root: &Path) -> Directory {
    let directory = Directory::new(root.join("mps"), "/proc".as_ref());
    let (own, options) = (directory.clone(), Options { dev: root.join("dev"), ..Options::default() });
    std::thread::spawn(move || mps::supervise(&own, options));
    directory
}

fn first_outcome(directory: &Directory, daemon: &DaemonSpec) -> Status {
    directory.want("a", daemon).unwrap();
    let start = Instant::now();
    loop {
        match directory.status("a").unwrap() {
            Status::Unsupervised | Status::Starting if start.elapsed() < PATIENCE => {}
            outcome => return outcome,
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn end(directory: &Directory, root: &Path) {
    directory.withdraw("a").unwrap();
    directory.wait_until_gone("a", PATIENCE).unwrap();
    assert!(!fs::read_to_string("/proc/self/mountinfo").unwrap().contains(root.to_str().unwrap()));
}

#[test]
#[ignore = "needs root"]
fn a_daemon_has_its_nodes_and_a_bounded_dev_shm_of_its_own() {
    let root = tempfile::tempdir().unwrap();
    let node = Node::create(&root.path().join("node"), &Hardware::new("l4", 1).unwrap()).unwrap();
    let driver = Search::new(node.root()).find().unwrap();
    let volume = Store::open(root.path().join("volumes")).unwrap().build(&driver).unwrap();
    let directory = supervised(root.path());
    let daemon = daemon(volume.path().into(), &node.state().unwrap().gpus[0].uuid);
    assert_eq!(first_outcome(&directory, &daemon), Status::Ready);

    let (pipe, shm) = (directory.pipe_directory("a").unwrap(), directory.shm_directory("a").unwrap());
    let pid = fs::read_to_string(pipe.join("nvidia-cuda-mps-control.pid")).unwrap();
    let filesystem = |path: &Path| path.metadata().unwrap().dev();
    assert_eq!(filesystem(format!("/proc/{pid}/root/dev/shm").as_ref()), filesystem(&shm));
    assert_ne!(filesystem("/dev/shm".as_ref()), filesystem(&shm));
    assert_eq!(
        fs::write(shm.join("big"), vec![1; 3 << 20]).unwrap_err().kind(),
        std::io::ErrorKind::StorageFull
    );
    assert_eq!([&pipe, &shm].map(|path| path.metadata().unwrap().mode() & 0o7777), [0o1777; 2]);
    let made = root.path().join("dev/nvidia-caps/nvidia-cap21").metadata().unwrap();
    assert_eq!((made.rdev(), made.mode()), (rustix::fs::makedev(510, 21), 0o020_666));
    end(&directory, root.path());
}

/// The server starts only after the limits were set and read back.
#[test]
#[ignore = "needs root and the real drivers"]
fn the_real_daemons_take_their_limits_and_their_servers_words_are_reported() {
    for branch in [535, 550] {
        let root = tempfile::tempdir().unwrap();
        let directory = supervised(root.path());
        let daemon = daemon(crate::real_volume(branch), "GPU-11111111-2222-3333-4444-555555555555");
        for (multi_user, words) in
            [(false, "Failed to start : "), (true, "this driver has no multi-user MPS")]
        {
            let outcome = first_outcome(&directory, &DaemonSpec { multi_user, ..daemon.clone() });
            assert!(matches!(&outcome, Status::Failed(why) if why.contains(words)), "{outcome:?}");
        }
        end(&directory, root.path());
    }
}

/// What a control program's daemon answers to each line of `script`, which must end it.
fn answers(program: &Path, script: &[&str]) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    let command = || {
        let mut command = Command::new(program);
        command
            .envs(["CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_LOG_DIRECTORY"].map(|name| (name, directory.path())));
        command
    };
    let ask = |line: &&str| {
        let mut front_end = command().stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        writeln!(front_end.stdin.take().unwrap(), "{line}").unwrap();
        format!("{line}: {}", String::from_utf8(front_end.wait_with_output().unwrap().stdout).unwrap())
    };
    assert!(command().arg("-d").status().unwrap().success());
    script.iter().map(ask).collect()
}

#[test]
#[ignore = "needs the real drivers"]
fn the_simulated_daemon_answers_as_the_real_ones_do() {
    const LIMIT: &str = "get_default_device_pinned_mem_limit 0";
    let script = [
        "get_default_active_thread_percentage",
        "set_default_active_thread_percentage 50",
        "set_default_active_thread_percentage 0",
        "set_default_active_thread_percentage 101",
        LIMIT,
        "set_default_device_pinned_mem_limit 0 100M",
        LIMIT,
        "set_default_device_pinned_mem_limit 0 2047M",
        LIMIT,
        "set_default_device_pinned_mem_limit GPU-11111111-2222-3333-4444-555555555555 3G",
        LIMIT,
        "get_server_list",
        "ps",
        "bogus",
        "quit",
    ];
    let root = tempfile::tempdir().unwrap();
    Node::create(root.path(), &Hardware::new("l4", 1).unwrap()).unwrap();
    let simulated = answers(&root.path().join("usr/bin/nvidia-cuda-mps-control"), &script);
    for branch in [535, 550] {
        assert_eq!(
            answers(&crate::real_volume(branch).join("bin/nvidia-cuda-mps-control"), &script),
            simulated
        );
    }
}
