//! The simulated `nvidia-imex`. It finds and keeps its peers over real sockets, and shares no memory.

mod commands;
mod config;
#[path = "../../src/model/mod.rs"]
pub mod model;
mod peers;

use std::ffi::c_int;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::net::{IpAddr, TcpListener, UdpSocket};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use commands::{Commands, IS_HUNG, IS_READY};
use config::Config;
use model::identity::View;
use model::imex::{CRASH, HANG, HISTORY, IMEX_CAPABILITY, SESSION, START_DELAY};
use model::state::{CLIENTS, HOLDERS};
use peers::{Greeting, Peers, resolve};

/// The peers that may still have this node's memory mapped. A daemon that finds the file waits for them.
const IMPORTERS: &str = "/var/run/nvidia-imex/persist.dat";
const SIGNAL_PAUSE: Duration = Duration::from_secs(5);
const SIGUSR1: c_int = 10;
const STOP_SIGNALS: [c_int; 3] = [2, 3, 15];
const O_PATH: c_int = 0o10_000_000;

static IS_SIGNALLED: AtomicBool = AtomicBool::new(false);
static IS_STOPPING: AtomicBool = AtomicBool::new(false);

fn catch_signals() {
    unsafe extern "C" {
        fn signal(number: c_int, handler: extern "C" fn(c_int)) -> usize;
    }
    extern "C" fn note(number: c_int) {
        if number == SIGUSR1 { &IS_SIGNALLED } else { &IS_STOPPING }.store(true, Ordering::SeqCst);
    }
    for number in STOP_SIGNALS.into_iter().chain([SIGUSR1]) {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal(number, note) };
    }
}

fn log(level: &str, message: &str) {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    eprintln!("[{now:.3}] [{level}] [tid {}] {message}", std::process::id());
}

fn hash(content: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    hasher.finish()
}

fn authority(config: &Config) -> io::Result<u64> {
    if config.get("IMEX_ENABLE_AUTH_ENCRYPTION") != Some("1") {
        return Ok(0);
    }
    let read = |key: String| {
        fs::read(config.get(&key).unwrap_or_default())
            .map_err(|cause| io::Error::other(format!("Cannot read {key}: {cause}")))
    };
    let keys = ["SERVER", "CLIENT"]
        .into_iter()
        .flat_map(|side| ["KEY", "CERT", "CERT_AUTH"].map(|file| format!("IMEX_{side}_{file}")));
    Ok(hash(keys.map(read).collect::<io::Result<Vec<_>>>()?.pop()))
}

/// Takes the kernel's one session, and opens the driver and every GPU.
fn open_driver(view: &View, root: &Path) -> io::Result<Vec<File>> {
    // On the host, the real daemon makes this node itself.
    let is_on_the_host = std::env::current_exe()?.starts_with(root);
    if !is_on_the_host && !Path::new(&format!("/dev/nvidia-caps/nvidia-cap{IMEX_CAPABILITY}")).exists() {
        return Err(io::Error::other("Failed to acquire the fabric-imex-mgmt capability"));
    }
    let session = File::create(root.join(SESSION))?;
    session.try_lock().map_err(|_| io::Error::other("Failed to allocate the IMEX session: NV_ERR_IN_USE"))?;
    let mut files = vec![session];
    for lock in (0..view.state.gpus.len()).map(|index| format!("{HOLDERS}/{index}")).chain([CLIENTS.into()]) {
        files.push(File::open(root.join(lock)).and_then(|file| file.lock_shared().map(|()| file))?);
    }
    let open =
        |minor| File::options().read(true).custom_flags(O_PATH).open(root.join(format!("dev/nvidia{minor}")));
    files.extend(view.state.gpus.iter().flat_map(|gpu| open(gpu.minor)));
    Ok(files)
}

fn run() -> io::Result<()> {
    let config = Config::read(&Vec::from_iter(std::env::args()))?;
    let view = View::now()
        .filter(View::matches_module)
        .ok_or(io::Error::other("The driver's version is incompatible"))?;
    let root = view.root.clone().ok_or(io::Error::other("No driver is loaded"))?;
    let note = |what: &str| {
        File::options()
            .create(true)
            .append(true)
            .open(root.join(HISTORY))?
            .write_all(format!("{what}\n").as_bytes())
    };
    let _driver = open_driver(&view, &root)?;
    let delay = fs::read_to_string(root.join(START_DELAY)).ok().and_then(|text| text.parse().ok());
    std::thread::sleep(Duration::from_millis(delay.unwrap_or(0)));

    let nodes = fs::read_to_string(
        config.get("IMEX_NODE_CONFIG_FILE").unwrap_or("/etc/nvidia-imex/nodes_config.cfg"),
    )?;
    let names = Vec::from_iter(nodes.split_whitespace().map(String::from));
    let bound: Option<IpAddr> = config.get("BIND_INTERFACE_IP").and_then(|address| address.parse().ok());
    let is_own =
        |address: &IpAddr| bound.is_none_or(|own| own == *address) && UdpSocket::bind((*address, 0)).is_ok();
    let own = names.iter().enumerate().find_map(|(id, name)| Some((id, resolve(name).filter(is_own)?)));
    let (id, address) = own.ok_or(io::Error::other("No matching network interface is in the nodes file"))?;
    let bind = |port| {
        TcpListener::bind((address, port))
            .map_err(|cause| io::Error::other(format!("Cannot bind port {port}: {cause}")))
    };
    let port = config.port("IMEX_CMD_PORT", 50005);
    let (for_peers, for_commands) = (bind(config.port("SERVER_PORT", 50000))?, bind(port)?);
    let greeting =
        Greeting { version: view.version.clone(), map: hash(&names), authority: authority(&config)? };
    catch_signals();
    let peers = Peers::start(names, id, for_peers, greeting)?;
    let commands = Commands { peers: peers.clone(), port };
    if let Some(path) = config.get("IMEX_CMD_UNIX_DOMAIN_PATH") {
        let _ = fs::remove_file(path);
        let (listener, commands) = (UnixListener::bind(path)?, commands.clone());
        std::thread::spawn(move || commands.answer_each(listener.incoming().flatten()));
    }
    std::thread::spawn(move || commands.answer_each(for_commands.incoming().flatten()));
    note("start")?;
    log("INFO", &format!("Identified this node as ID {id}"));

    let recovers = config.get("IMEX_WAIT_FOR_QUORUM") == Some("RECOVERY");
    let mut importers = fs::read_to_string(IMPORTERS).ok().filter(|_| recovers).unwrap_or_default();
    let mut signalled = None::<Instant>;
    while !IS_STOPPING.load(Ordering::SeqCst) {
        let connected = String::from_iter(
            peers.links().filter(|link| link.is_importer).map(|link| link.name.clone() + "\n"),
        );
        IS_READY.fetch_or(importers.lines().all(|name| connected.contains(name)), Ordering::SeqCst);
        if IS_READY.load(Ordering::SeqCst) && connected != importers && recovers {
            let _ = fs::write(IMPORTERS, &connected);
            importers = connected;
        }
        if IS_SIGNALLED.swap(false, Ordering::SeqCst) {
            if signalled.is_some_and(|at| at.elapsed() < SIGNAL_PAUSE) {
                note("dropped-signal")?;
            } else {
                signalled = Some(Instant::now());
                peers.greeting.lock().unwrap().authority = authority(&config)?;
                peers.redial();
                note("signal")?;
            }
        }
        IS_HUNG.fetch_or(fs::remove_file(root.join(HANG)).is_ok(), Ordering::SeqCst);
        if fs::remove_file(root.join(CRASH)).is_ok() {
            return Err(io::Error::other("Internal error"));
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    peers.say_goodbye();
    let _ = recovers.then(|| fs::remove_file(IMPORTERS));
    note("stop")
}

fn main() -> ExitCode {
    run()
        .inspect_err(|error| log("ERROR", &error.to_string()))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
