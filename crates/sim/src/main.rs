//! `gpu-sim`: makes a simulated GPU node, and breaks it on request.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use driver_volume::DriverVersion;
use gpu_sim::{
    Daemon, Effect, Error, Fabric, Hardware, Iommu, Latency, Node, Nvlink, Phase, Process, Service,
};

/// A simulated NVIDIA GPU node. Changes take effect in running processes.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Make DIR a host root with dev, proc, sys and a driver
    Create {
        dir: PathBuf,
        /// Copy a real node, from the output of `nvidia-smi -q -x` or of `gpu-dra doctor --bundle`
        #[arg(long, value_name = "FILE", conflicts_with_all = ["profile", "gpus", "minors", "driver_version"])]
        from: Option<PathBuf>,
        /// a100, h100, gb200, l4, a30 or v100
        #[arg(long, default_value = "h100")]
        profile: String,
        /// How many GPUs
        #[arg(long, default_value_t = 8)]
        gpus: u32,
        /// Each GPU's device minor instead, such as 2,3,0,1
        #[arg(long, value_delimiter = ',', conflicts_with = "gpus")]
        minors: Option<Vec<u32>>,
        /// Which GPUs NVLink joins: none, pairs or all. By default, as the card is sold
        #[arg(long)]
        nvlink: Option<Nvlink>,
        /// The driver to install and load
        #[arg(long, default_value = gpu_sim::DEFAULT_DRIVER)]
        driver_version: DriverVersion,
        /// What the kernel offers for passthrough: off, legacy or iommufd
        #[arg(long, conflicts_with = "from")]
        iommu: Option<Iommu>,
        /// Add a Fabric Manager that has partitions
        #[arg(long, conflicts_with = "from")]
        fabric_manager: bool,
        /// Refuse if the host whose root is at this path has a real NVIDIA driver
        #[arg(long, value_name = "DIR")]
        host_root: Option<PathBuf>,
        /// A further place on that host to look for one
        #[arg(long, default_value = "/", value_name = "DIR")]
        host_driver_root: String,
    },
    /// Raise an XID error, with the log line, the events and the recovery action of the real driver
    Xid {
        dir: PathBuf,
        /// The GPU's NVML index
        #[arg(long)]
        gpu: usize,
        /// The ID of the GPU instance that it is traced to
        #[arg(long)]
        instance: Option<u32>,
        /// The recovery action that the driver asks for instead, such as 2 for a reboot
        #[arg(long, value_name = "NUMBER")]
        recovery_action: Option<u32>,
        /// Keep the recovery action through any reset, until a repair or a reboot
        #[arg(long)]
        outlasts_resets: bool,
        code: u64,
    },
    /// Give a GPU a row remap that is pending until a repair
    Remap {
        dir: PathBuf,
        /// The GPU's NVML index
        #[arg(long)]
        gpu: usize,
        /// One that has failed for good instead
        #[arg(long)]
        failed: bool,
    },
    /// Make a GPU fall off the bus
    Lose {
        dir: PathBuf,
        /// The GPU's NVML index
        #[arg(long)]
        gpu: usize,
        /// As if before the driver was loaded, so that only the PCI bus shows it
        #[arg(long)]
        unlisted: bool,
    },
    /// Make an NVML function misbehave
    Fail {
        dir: PathBuf,
        /// The function, such as nvmlDeviceGetName
        #[arg(long, value_name = "SYMBOL")]
        call: String,
        /// not-supported, unknown or hang, or a delay such as 1500ms
        #[arg(long, value_name = "EFFECT")]
        with: Effect,
        /// Only for the GPU with this NVML index
        #[arg(long)]
        gpu: Option<usize>,
    },
    /// Put a GPU into MIG mode with exactly these partitions, as an operator would with nvidia-smi
    Mig {
        dir: PathBuf,
        /// The GPU's NVML index
        #[arg(long)]
        gpu: usize,
        /// Such as 1g.5gb; 1g.5gb@6 at that memory slice; 3g.20gb:1+2 with those compute instances
        partitions: Vec<String>,
        /// Leave MIG mode instead
        #[arg(long, conflicts_with = "partitions")]
        off: bool,
    },
    /// Run a process on a GPU or on one of its GPU instances, until a repair
    Busy {
        dir: PathBuf,
        /// The GPU's NVML index
        #[arg(long)]
        gpu: usize,
        /// The GPU instance's ID
        #[arg(long)]
        instance: Option<u32>,
        /// The process's ID
        #[arg(long, default_value_t = 4242)]
        pid: u32,
        /// The device memory that it holds
        #[arg(long, default_value_t = 1, value_name = "MIB")]
        memory: u32,
        /// The part of the time in which its kernels run
        #[arg(long, default_value_t = 0, value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(..=100))]
        utilization: u32,
        /// Make it a graphics process, such as a display server
        #[arg(long)]
        graphics: bool,
    },
    /// End a process that `busy` has started
    Exit {
        dir: PathBuf,
        /// The GPU's NVML index
        #[arg(long)]
        gpu: usize,
        /// The process's ID
        #[arg(long, default_value_t = 4242)]
        pid: u32,
        /// Memory that stays in use until a reset or a repair
        #[arg(long, default_value_t = 0, value_name = "MIB")]
        leak: u32,
    },
    /// Keep the GPUs open as one of NVIDIA's daemons does, until this process is killed
    Daemon { dir: PathBuf, daemon: Daemon },
    /// Change a GPU's settings, as an operator would with nvidia-smi, and print them
    Settings {
        dir: PathBuf,
        /// The GPU's NVML index
        #[arg(long)]
        gpu: usize,
        /// default, prohibited or exclusive_process
        #[arg(long, value_name = "MODE")]
        compute_mode: Option<String>,
        /// default, short, medium or long
        #[arg(long, value_name = "LENGTH")]
        time_slice: Option<String>,
    },
    /// Make the running MPS control daemons die
    CrashMps { dir: PathBuf },
    /// Make MPS control daemons fail to start with this message, until a repair
    RefuseMps { dir: PathBuf, message: String },
    /// Make nvidia-imex misbehave, and print how often it has started
    Imex {
        dir: PathBuf,
        /// The running daemon dies
        #[arg(long)]
        crash: bool,
        /// The running daemon stops answering
        #[arg(long)]
        hang: bool,
        /// Each later daemon takes this long to start
        #[arg(long, value_name = "MILLISECONDS")]
        start_delay: Option<u32>,
    },
    /// Change the node's NVLink fabric
    Fabric {
        dir: PathBuf,
        /// absent, starting, broken or ready
        #[arg(default_value = "ready")]
        phase: Phase,
        /// Only for the GPU with this NVML index
        #[arg(long, conflicts_with_all = ["cluster", "clique", "channels"])]
        gpu: Option<usize>,
        /// The number that its cluster UUID spells; 0 is a fabric that ends at the node
        #[arg(long)]
        cluster: Option<u128>,
        /// Its clique's ID
        #[arg(long)]
        clique: Option<u32>,
        /// How many IMEX channels the driver has
        #[arg(long)]
        channels: Option<u32>,
    },
    /// Start or stop Fabric Manager
    FabricManager {
        dir: PathBuf,
        /// running, stopped, resuming (a restart that keeps the partitions) or unpartitioned
        service: Service,
    },
    /// Bind a GPU to vfio-pci, now and at each boot
    Vfio {
        dir: PathBuf,
        /// The GPU's position on the bus
        #[arg(long)]
        gpu: usize,
    },
    /// Make the GPUs as slow as real ones
    Latency {
        dir: PathBuf,
        /// The time to open a GPU that no process has open, as without persistence mode
        #[arg(long, default_value_t = 0, value_name = "MILLISECONDS")]
        wake: u32,
        /// The time of each MIG change, during which other calls about that GPU wait
        #[arg(long, default_value_t = 0, value_name = "MILLISECONDS")]
        mig: u32,
    },
    /// Clear every fault and end every process
    Repair { dir: PathBuf },
    /// Start a new boot, which loads the installed driver
    Reboot { dir: PathBuf },
    /// Unload the kernel module, unless a process has the driver open
    Unload { dir: PathBuf },
    /// Load the installed driver
    Load {
        dir: PathBuf,
        /// Load this module too
        #[arg(long, value_name = "NAME", value_parser = ["gdrdrv", "nvidia-fs"])]
        module: Vec<String>,
    },
    /// Replace the driver's files; the loaded module stays until a reboot
    Install { dir: PathBuf, version: DriverVersion },
}

fn run(command: Command) -> Result<(), Error> {
    match command {
        Command::Create {
            dir,
            from,
            profile,
            gpus,
            minors,
            nvlink,
            driver_version,
            iommu,
            fabric_manager,
            host_root,
            host_driver_root,
        } => {
            host_root
                .as_deref()
                .map_or(Ok(()), |host| gpu_sim::refuse_real_driver(host, &host_driver_root))?;
            if let Some(file) = from {
                return Node::replay(&dir, &file)?
                    .update(|state| state.nvlink = nvlink.unwrap_or(state.nvlink));
            }
            let usual = Hardware::new(&profile, gpus)?;
            let (minors, nvlink) = (minors.unwrap_or(usual.minors), nvlink.unwrap_or(usual.nvlink));
            let node = Node::create(&dir, &Hardware { minors, nvlink, driver_version, ..usual })?;
            iommu.map(|iommu| node.set_iommu(iommu)).transpose()?;
            let is_new = fabric_manager && node.state()?.fabric_manager.is_none();
            is_new.then(|| node.set_fabric_manager(Service::Running)).transpose().map(drop)
        }
        Command::Xid { dir, gpu, instance, recovery_action, outlasts_resets, code } => {
            let node = Node::open(&dir)?;
            // First, so that the XID does not ask for a reset meanwhile.
            node.update_gpu(gpu, |gpu| {
                gpu.recovery_action = recovery_action.unwrap_or(gpu.recovery_action);
                gpu.outlasts_resets |= outlasts_resets;
            })?;
            node.xid_in(gpu, instance, code)
        }
        Command::Remap { dir, gpu, failed } => Node::open(&dir)?.remap(gpu, failed),
        Command::Lose { dir, gpu, unlisted: true } => Node::open(&dir)?.unlist(gpu),
        Command::Lose { dir, gpu, .. } => Node::open(&dir)?.lose(gpu),
        Command::Fail { dir, call, with, gpu } => Node::open(&dir)?.fail(&call, with, gpu),
        Command::Mig { dir, gpu, off: true, .. } => Node::open(&dir)?.leave_mig_mode(gpu),
        Command::Mig { dir, gpu, partitions, .. } => Node::open(&dir)?.partition(gpu, &partitions.join(" ")),
        Command::Busy { dir, gpu, instance, pid, memory, utilization, graphics } => {
            let (node, process) =
                (Node::open(&dir)?, Process { pid, memory_mib: memory, utilization, instance });
            if graphics {
                node.update_gpu(gpu, |gpu| gpu.graphics_processes.push(process))
            } else {
                node.run(gpu, process)
            }
        }
        Command::Exit { dir, gpu, pid, leak } => Node::open(&dir)?.exit(gpu, pid, leak),
        Command::Daemon { dir, daemon } => {
            let (mut gpus, name) = (Node::open(&dir)?.start_daemon(daemon)?, "/proc/self/comm");
            std::fs::write(name, daemon.process_name()).map_err(|cause| Error::Io(name.into(), cause))?;
            loop {
                gpus.update()?;
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        }
        Command::Settings { dir, gpu, compute_mode, time_slice } => {
            let node = Node::open(&dir)?;
            compute_mode.iter().try_for_each(|name| node.set_compute_mode(gpu, name))?;
            time_slice.iter().try_for_each(|name| node.set_time_slice(gpu, name))?;
            node.settings(gpu).map(|settings| println!("{settings}"))
        }
        Command::CrashMps { dir } => Node::open(&dir)?.crash_mps(),
        Command::RefuseMps { dir, message } => Node::open(&dir)?.refuse_mps(&message),
        Command::Imex { dir, crash, hang, start_delay } => {
            let node = Node::open(&dir)?;
            println!("{}", node.count_imex("start"));
            start_delay.map_or(Ok(()), |delay| node.delay_imex(delay))?;
            hang.then(|| node.hang_imex()).transpose()?;
            crash.then(|| node.crash_imex()).transpose().map(drop)
        }
        Command::Fabric { dir, phase, gpu: Some(gpu), .. } => Node::open(&dir)?.set_fabric_phase(gpu, phase),
        Command::Fabric { dir, phase, cluster, clique, channels, .. } => Node::open(&dir)?.update(|state| {
            state.gpus.iter_mut().for_each(|gpu| gpu.fabric_phase = None);
            let old = state.fabric;
            let (cluster, clique) = (cluster.unwrap_or(old.cluster), clique.unwrap_or(old.clique));
            state.fabric = Fabric { phase, cluster, clique, channels: channels.unwrap_or(old.channels) };
        }),
        Command::FabricManager { dir, service } => Node::open(&dir)?.set_fabric_manager(service),
        Command::Vfio { dir, gpu } => Node::open(&dir)?.reserve_for_vms(gpu),
        Command::Latency { dir, wake, mig } => {
            Node::open(&dir)?.update(|state| state.latency = Latency { wake_ms: wake, mig_ms: mig })
        }
        Command::Repair { dir } => Node::open(&dir)?.repair(),
        Command::Reboot { dir } => Node::open(&dir)?.reboot(),
        Command::Unload { dir } => Node::open(&dir)?.unload(),
        Command::Load { dir, mut module } => {
            let node = Node::open(&dir)?;
            node.load()?;
            node.update(|state| {
                module.retain(|name| !state.extra_modules.contains(name));
                state.extra_modules.extend(module);
            })
        }
        Command::Install { dir, version } => Node::open(&dir)?.install(&version),
    }
}

fn main() -> ExitCode {
    run(Command::parse())
        .inspect_err(|error| eprintln!("gpu-sim: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
