//! Random interleavings of calls, kills, reboots and faults, with every invariant checked after each step.
//!
//! `SEED` fixes the choices. Where in a call a kill lands is up to the machine.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use gpu_sim::{Effect, Iommu};
use serde_json::json;
use testkit::{Availability, Host, Kubelet, Plugin, Prepared, wait_for, wait_until};

use super::device_plugin::DevicePlugin;
use super::dice::Dice;
use super::model::{self, Hardware, OPERATORS_GPU, OPERATORS_LAYOUT, Phase, Sharing, Workload};
use super::setting;
use super::tally::Tally;
use crate::host_with;
use crate::sharing::{MpsPod, mps, time_slicing};

const CALLS: [&str; 12] = [
    "nvmlInit",
    "nvmlDeviceGetHandleByUUID",
    "nvmlDeviceGetMemoryInfo",
    "nvmlDeviceGetEccMode",
    "nvmlDeviceGetMigMode",
    "nvmlDeviceSetMigMode",
    "nvmlDeviceGetGpuInstances",
    "nvmlDeviceCreateGpuInstanceWithPlacement",
    "nvmlGpuInstanceCreateComputeInstance",
    "nvmlDeviceGetAttributes",
    "nvmlComputeInstanceDestroy",
    "nvmlGpuInstanceDestroy",
];
const FLAGS: [&str; 6] = [
    "--repair=reset",
    "--reset-interval=1",
    "--max-resets=100000",
    "--feature-gates=DynamicMIG=true,MPSSupport=true,PassthroughSupport=true",
    "--kube-api-timeout=1",
    "--device-plugin-grace-time=0",
];
const MOST_WORKLOADS: usize = 7;

#[derive(Clone, Copy)]
enum Call {
    Prepare(usize),
    Unprepare(usize),
}

struct Simulation {
    plugin: Option<(Plugin, Kubelet)>,
    mps: Option<MpsPod>,
    device_plugin: Option<DevicePlugin>,
    /// Dropped after the processes, which print their logs from its directory if the test fails.
    host: Host,
    /// Whether a plugin may have seen a device plugin since the last kill, and so may still wait for its return.
    had_device_plugin: bool,
    /// Whether a rollout's old plugin may give a GPU back from VFIO, which the new one sees only in its next scan.
    is_scan_behind: bool,
    dice: Dice,
    workloads: Vec<Workload>,
    claims_made: u64,
    repairs: u64,
    /// Whether NVML or the API server has misbehaved since the last recovery. Calls may then fail.
    is_troubled: bool,
    /// Whether the CDI directory was emptied, and has not been seen whole since.
    is_emptied: bool,
    tally: Tally,
}

impl Simulation {
    fn step(&mut self, roll: Option<usize>) {
        let (name, action): (_, fn(&mut Self)) = match roll.unwrap_or_else(|| self.dice.below(100)) {
            0..1 => ("a driver reload", Self::reload_driver),
            1..5 => ("a device plugin's change", Self::change_device_plugin),
            5..8 => ("a reset", Self::reset),
            8..53 => ("calls", |simulation| simulation.run_calls(false)),
            53..55 => ("calls during a rollout", Self::roll_out),
            55..68 => ("calls and a kill", |simulation| simulation.run_calls(true)),
            68..70 => ("a hang and a kill", Self::hang_and_kill),
            70..74 => ("an NVML fault", Self::break_nvml),
            74..75 => ("an outage", |simulation| simulation.trouble(|host| host.api.set(Availability::Down))),
            75..87 => ("a recovery", Self::recover),
            87..89 => ("a reboot", Self::reboot),
            89..91 => ("an emptied CDI directory", Self::empty_cdi_directory),
            91..95 => ("a damaged record", Self::damage_record),
            95..99 => ("a forced deletion", Self::abandon),
            _ => ("a drain", Self::drain),
        };
        println!("{name}");
        action(self);
        model::check_no_device_has_two_owners(&self.workloads);
        model::check_running_pods_keep_their_devices(&self.host, &mut self.workloads, self.is_emptied);
        model::check_nothing_leaks(&self.host, &self.workloads);
        self.tally.resets =
            self.host.sim().state().unwrap().gpus.iter().map(|gpu| u64::from(gpu.resets)).sum();
    }

    /// Up to three calls at once, each for another claim.
    fn run_calls(&mut self, kills: bool) {
        let files = self.host.claim_files();
        self.workloads
            .retain(|workload| !matches!(workload.phase, Phase::Gone) || workload.has_files(&files));
        let mut chosen: Vec<_> = (0..=self.dice.below(3)).map(|_| self.choose_workload()).collect();
        chosen.sort_unstable();
        chosen.dedup();
        let calls: Vec<_> = chosen.into_iter().map(|at| self.choose_call(at)).collect();
        let longest = [3_000, 30_000, 300_000][self.dice.below(3)];
        let delay = kills.then(|| Duration::from_micros(self.dice.below(longest) as u64));
        self.make(&calls, delay);
    }

    fn choose_workload(&mut self) -> usize {
        let live: Vec<_> = (0..self.workloads.len())
            .filter(|at| !matches!(self.workloads[*at].phase, Phase::Gone))
            .collect();
        if let Some(at) = live.get(self.dice.below(MOST_WORKLOADS)) {
            return *at;
        }
        // The scheduler mostly gives out what is free, but a forced deletion can mislead it.
        let (mut choices, mut hardware) = (Hardware::all(), Vec::<Hardware>::new());
        let mut free = choices.clone();
        free.retain(|choice| {
            live.iter().all(|at| !self.workloads[*at].overlaps(std::slice::from_ref(choice)))
        });
        if !free.is_empty() && self.dice.below(5) > 0 {
            choices = free;
        }
        for _ in 0..=self.dice.below(2) {
            let choice = choices[self.dice.below(choices.len())].clone();
            hardware.extend(hardware.iter().all(|other| !other.overlaps(&choice)).then_some(choice));
        }
        self.claims_made += 1;
        let names: Vec<_> = hardware.iter().map(|device| device.name.as_str()).collect();
        let claim = self.host.claim(&format!("c{}x", self.claims_made), &names);
        let (sharing, config) = match (self.dice.below(3), hardware.iter().all(Hardware::is_whole)) {
            (0, true) => (Sharing::TimeSlicing, json!([time_slicing("Long")])),
            (1, true) => (Sharing::Mps, json!([mps("GpuConfig", json!({}))])),
            (1, false) if hardware.len() == 1 && !hardware[0].is_vfio() => {
                (Sharing::Mps, json!([mps("MigDeviceConfig", json!({}))]))
            }
            _ => (Sharing::None, json!([])),
        };
        self.host.edit_claim(&claim, |claim| claim["status"]["allocation"]["devices"]["config"] = config);
        self.workloads.push(Workload {
            claim,
            hardware,
            sharing,
            phase: Phase::Starting,
            devices: None,
            resets: 0,
        });
        self.workloads.len() - 1
    }

    fn choose_call(&mut self, at: usize) -> Call {
        let workload = &mut self.workloads[at];
        let prepares = match workload.phase {
            Phase::Starting => self.dice.below(4) > 0,
            Phase::Running(..) => self.dice.below(4) == 0,
            _ => false,
        };
        if prepares {
            return Call::Prepare(at);
        }
        workload.phase = Phase::Stopping;
        Call::Unprepare(at)
    }

    fn make(&mut self, calls: &[Call], kill_after: Option<Duration>) {
        let (kubelet, files) = (self.plugin.as_ref().unwrap().1.clone(), self.host.claim_files());
        let was_returning = self.is_scan_behind || model::awaits_checks_after_vfio(&self.host);
        let (host, workloads, plugin) = (&self.host, &self.workloads, &mut self.plugin);
        let run = |call: &Call| -> (Option<testkit::Pod>, Option<Prepared>) {
            match *call {
                Call::Prepare(at) => {
                    let pod = (!workloads[at].is_running()).then(|| host.run_pod(&workloads[at].claim));
                    let answer = kubelet
                        .prepare_all(std::slice::from_ref(&workloads[at].claim), Duration::from_secs(120));
                    (pod, answer.map(|mut answers| answers.remove(0)))
                }
                Call::Unprepare(at) => {
                    (None, Some(kubelet.unprepare(&workloads[at].claim).map(|()| Vec::new())))
                }
            }
        };
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let running: Vec<_> = calls.iter().map(|call| scope.spawn(|| run(call))).collect();
            if let Some(delay) = kill_after {
                std::thread::sleep(delay);
                *plugin = None;
            }
            running.into_iter().map(|call| call.join().unwrap()).collect()
        });
        for (call, (pod, answer)) in calls.iter().zip(outcomes) {
            let (Call::Prepare(at) | Call::Unprepare(at)) = *call;
            println!(
                "  {} {:?}: {:?}",
                self.workloads[at].claim.name,
                self.workloads[at].hardware,
                answer.as_ref().map(|a| a.as_ref().map(Vec::len))
            );
            match (*call, answer) {
                (Call::Prepare(_), Some(Ok(devices))) => self.started(at, pod, devices),
                (Call::Unprepare(_), Some(Ok(_))) => self.ended(at),
                (Call::Prepare(_), Some(Err(error))) => {
                    let conflicts = |(other, workload): (usize, &Workload)| {
                        let may_hold = !matches!(workload.phase, Phase::Gone)
                            || workload.has_files(&files)
                            || calls.iter().any(|c| matches!(c, Call::Unprepare(u) if *u == other));
                        other != at && may_hold && workload.overlaps(&self.workloads[at].hardware)
                    };
                    let has_conflict =
                        !self.workloads[at].is_running() && self.workloads.iter().enumerate().any(conflicts);
                    // A daemon that failed while its GPU was away reports that until its next try.
                    let has_old_failure =
                        self.workloads[at].has_files(&files) && error.contains("no CUDA-capable device");
                    // NVML does not show a GPU that is on VFIO, and one that is back is withheld until it is checked.
                    let is_about_vfio = ["has no device", "no longer shows", "from VFIO", "being given back"]
                        .iter()
                        .any(|cause| error.contains(cause));
                    let needs_vfios_gpu = self.workloads[at].hardware.iter().any(|device| device.gpu == 0);
                    assert!(
                        self.is_troubled
                            || has_old_failure
                            || has_conflict && error.contains("is held by")
                            || is_about_vfio && (has_conflict || was_returning && needs_vfios_gpu)
                            || error.contains("its GPU is being reset")
                            || self.had_device_plugin && error.contains("device plugin"),
                        "nothing explains this: {error}"
                    );
                    self.tally.refused += 1;
                }
                _ if kill_after.is_some() => self.tally.calls_cut_short += 1,
                (_, answer) => panic!("only a kill may fail a call as a whole, or an unprepare: {answer:?}"),
            }
        }
        if kill_after.is_some() {
            self.restart(|_| {});
        }
    }

    fn started(&mut self, at: usize, pod: Option<testkit::Pod>, devices: Vec<testkit::Device>) {
        let workload = &mut self.workloads[at];
        assert_eq!(
            workload.devices.get_or_insert(devices.clone()),
            &devices,
            "the kubelet keeps the first IDs"
        );
        let contested = self.device_plugin.as_ref().map(|plugin| plugin.gpu);
        assert!(
            workload.hardware.iter().all(|device| Some(device.gpu) != contested),
            "a device plugin has it too"
        );
        self.tally.prepared_with_mps += u64::from(workload.sharing == Sharing::Mps);
        self.tally.passed_through += u64::from(workload.hardware.iter().any(Hardware::is_vfio));
        if let Some(pod) = pod {
            workload.phase = Phase::Running(pod, None);
            workload.resets = workload.resets_now(&self.host);
        }
        self.tally.prepared += 1;
    }

    fn ended(&mut self, at: usize) {
        self.workloads[at].phase = Phase::Gone;
        self.host.delete_claim(&self.workloads[at].claim);
        self.tally.unprepared += 1;
    }

    fn restart(&mut self, meanwhile: impl FnOnce(&Host)) {
        self.plugin = None;
        self.tally.kills += 1;
        self.is_scan_behind = false;
        // A kernel finishes a call whose process has died, and so must the simulator.
        wait_until("the workers' end", || {
            File::open(self.host.path("root/gpu-sim/clients")).unwrap().try_lock().is_ok()
        });
        self.host.sim().update(|state| state.faults.retain(|fault| fault.effect != Effect::Hang)).unwrap();
        meanwhile(&self.host);
        self.had_device_plugin =
            self.device_plugin.is_some() || self.host.state("device-plugin.json").exists();
        self.host.api.forget_history();
        self.plugin = Some(self.host.start(&FLAGS));
    }

    /// The old plugin still publishes and cleans up, while the new one gets the calls.
    fn roll_out(&mut self) {
        self.tally.rollouts += 1;
        self.is_scan_behind = !model::stored(&self.host, "vfio").is_empty();
        // With NVML failing, the new plugin would rightly halt the rollout.
        let flags = Vec::from_iter(FLAGS.into_iter().chain(self.is_troubled.then_some("--force-rollout")));
        let _old = self.plugin.replace(self.host.start(&flags));
        (0..3).for_each(|_| self.run_calls(false));
    }

    /// Asks for the reset of any GPU, mostly frees that GPU, and races the reset with calls, and perhaps with a kill.
    fn reset(&mut self) {
        self.repairs += 1;
        let gpu = self.dice.below(3);
        self.host.annotate(json!({"gpu.nvidia.com/reset": format!("gpu-{gpu}@{}", self.repairs)}));
        if self.dice.below(4) > 0 {
            for at in 0..self.workloads.len() {
                let workload = &mut self.workloads[at];
                if !matches!(workload.phase, Phase::Gone)
                    && workload.hardware.iter().any(|device| device.gpu == gpu)
                {
                    workload.phase = Phase::Stopping;
                    self.make(&[Call::Unprepare(at)], None);
                }
            }
            // An injected fault may keep the reset from starting.
            let deadline = Instant::now() + Duration::from_secs(3);
            wait_until("the reset", || {
                Instant::now() > deadline || model::is_stored(&self.host, "repairs", &[model::UNDER_WAY])
            });
        }
        std::thread::sleep(Duration::from_millis(self.dice.below(400) as u64));
        let kills = self.dice.below(2) == 0;
        self.run_calls(kills);
    }

    fn trouble(&mut self, cause: impl FnOnce(&Host)) {
        self.is_troubled = true;
        cause(&self.host);
    }

    fn hang_and_kill(&mut self) {
        let call = CALLS[self.dice.below(CALLS.len())];
        self.tally.nvml_faults += 1;
        self.host.sim().fail(call, Effect::Hang, None).unwrap();
        self.run_calls(true);
    }

    fn break_nvml(&mut self) {
        let (call, gpu, kind) = (CALLS[self.dice.below(CALLS.len())], self.dice.below(3), self.dice.below(8));
        self.tally.nvml_faults += 1;
        self.trouble(|host| {
            match kind {
                0 => host.sim().lose(gpu),
                1 => host.sim().xid(gpu, 48),
                2 => host.sim().fail(call, Effect::Unknown, None),
                _ => host.sim().fail(call, Effect::Unknown, Some(gpu)),
            }
            .unwrap()
        });
    }

    /// Removes every injected fault, after which the node must recover unaided.
    fn recover(&mut self) {
        if std::mem::take(&mut self.is_troubled) {
            self.host.api.set(Availability::Up);
            if self.dice.below(10) == 0 {
                self.tally.unaided_recoveries += 1;
                self.host.sim().repair().unwrap();
                self.wait_for_health();
            }
            // A restart avoids the wait for the next scan, and drops the reports that are still in flight.
            self.restart(|host| host.sim().repair().unwrap());
            self.wait_for_health();
        }
        let running = self.workloads.iter().filter(|workload| workload.is_running());
        running
            .for_each(|w| wait_until("the specs", || self.host.edits(w.devices.as_ref().unwrap()).is_some()));
        self.is_emptied = false;
    }

    fn wait_for_health(&mut self) {
        self.unblock_resets();
        let kubelet = &self.plugin.as_ref().unwrap().1;
        let (mut annotated_at, repairs) = (None::<Instant>, &mut self.repairs);
        let read_health = || {
            // A repair annotation counts only for the faults that were noticed before it.
            if annotated_at.is_none_or(|at| at.elapsed() > Duration::from_secs(3)) {
                (annotated_at, *repairs) = (Some(Instant::now()), *repairs + 1);
                let all: String = (0..3).map(|gpu| format!("gpu-{gpu}@{repairs} ")).collect();
                self.host.annotate(json!({"gpu.nvidia.com/repaired": all}));
            }
            kubelet.health("v1")
        };
        wait_for("health", read_health, |health| {
            let is_on_vfio = health.get("gpu-vfio-0").is_some_and(|own| own.starts_with("Unknown"));
            health.len() > if is_on_vfio { 25 } else { 50 }
                && health.iter().all(|(name, own)| own == "Healthy" || is_on_vfio && name == "gpu-vfio-0")
        });
        wait_until("the releases", || testkit::names_in(self.host.state("ended")).is_empty());
        let load = self.driver_load();
        wait_until("the hand-over checks", || {
            !model::is_stored(&self.host, "hand-over", &[r#""cause""#, &load])
        });
    }

    fn driver_load(&self) -> String {
        nvidia::Kernel::new(self.host.path("root/proc"), self.host.path("root/sys")).driver_load()
    }

    fn reboot(&mut self) {
        self.tally.reboots += 1;
        self.mps = None;
        self.restart(|host| {
            host.sim().reboot().and_then(|()| host.sim().partition(OPERATORS_GPU, OPERATORS_LAYOUT)).unwrap();
            let _ = fs::remove_dir_all(host.path("cdi"));
        });
        self.mps = Some(MpsPod::start(&self.host));
        self.workloads
            .iter_mut()
            .filter(|workload| workload.is_running())
            .for_each(|workload| workload.phase = Phase::Starting);
    }

    /// Reloads the driver under pods that don't have it open. The kubelet does not call, so the plugin must set their
    /// devices up again by itself.
    fn reload_driver(&mut self) {
        self.recover();
        self.tally.driver_reloads += 1;
        self.finish_resets();
        let (host, sim) = (&self.host, self.host.sim());
        host.annotate(json!({"gpu.nvidia.com/maintenance": "true"}));
        host.wait_for_devices(&[]);
        wait_until("the unloading", || sim.unload().is_ok());
        sim.load().and_then(|()| sim.partition(OPERATORS_GPU, OPERATORS_LAYOUT)).unwrap();
        self.wait_for_health();
        // An abandoned claim may have given its GPU back during the maintenance, when it could not be checked.
        wait_until("the checks after VFIO", || !model::awaits_checks_after_vfio(&self.host));
        let load = self.driver_load();
        for workload in self.workloads.iter_mut().filter(|workload| workload.is_running()) {
            wait_for("its devices", || model::what_it_lacks(&self.host, workload), Option::is_none);
            // A recreated partition may have other device nodes, which reach its spec a moment later.
            let record = self.host.state(&format!("claims/{}.json", workload.claim.uid));
            wait_until("its spec", || {
                let Ok(record) = serde_json::from_slice::<serde_json::Value>(&fs::read(&record).unwrap())
                else {
                    return false;
                };
                let edits =
                    self.host.edits(workload.devices.as_ref().unwrap()).unwrap_or_default().to_string();
                let mut made = record["devices"]
                    .as_array()
                    .into_iter()
                    .flatten()
                    .filter_map(|device| device.pointer("/partition/onDemand/stage/made/uuid")?.as_str());
                record["driverLoad"].as_str().is_none_or(|own| own == load)
                    && made.all(|uuid| edits.contains(uuid))
            });
            if let Phase::Running(_, edits) = &mut workload.phase {
                *edits = None;
            }
        }
    }

    fn finish_resets(&mut self) {
        self.host.annotate(json!({}));
        self.unblock_resets();
        let are_over = |files: &Vec<String>| files.iter().all(|file| !file.contains(model::UNDER_WAY));
        wait_for("the end of the resets", || model::stored(&self.host, "repairs"), are_over);
    }

    /// An interrupted reset is not finished while a device plugin hands out its GPU.
    fn unblock_resets(&mut self) {
        self.device_plugin.take_if(|_| model::is_stored(&self.host, "repairs", &[model::UNDER_WAY]));
    }

    fn change_device_plugin(&mut self) {
        match &mut self.device_plugin {
            Some(plugin) if self.dice.below(3) == 0 => plugin.stop_or_resume(),
            Some(_) => self.device_plugin = None,
            None => {
                // A device plugin finds its GPUs with NVML, which shows only those on NVIDIA's driver.
                let state = self.host.sim().state().unwrap();
                let gpus = Vec::from_iter((0..3).filter(|gpu| state.driver_of(*gpu, 0) == Some("nvidia")));
                self.tally.device_plugins += 1;
                self.had_device_plugin = true;
                self.device_plugin = Some(DevicePlugin::start(&self.host, gpus[self.dice.below(gpus.len())]));
            }
        }
    }

    fn empty_cdi_directory(&mut self) {
        self.is_emptied = true;
        let specs = testkit::names_in(self.host.path("cdi"));
        specs.iter().for_each(|name| drop(fs::remove_file(self.host.path("cdi").join(name))));
    }

    fn damage_record(&mut self) {
        let running: Vec<_> = self.workloads.iter().filter(|workload| workload.is_running()).collect();
        let Some(victim) = running.get(self.dice.below(running.len().max(1))) else { return };
        let path = self.host.state(&format!("claims/{}.json", victim.claim.uid));
        let mut bytes = fs::read(&path).unwrap();
        let at = self.dice.below(bytes.len().max(1));
        match bytes.get_mut(at).filter(|_| self.dice.below(2) == 0) {
            Some(byte) if at > 12 => *byte ^= 1,
            _ => bytes.truncate(at),
        }
        fs::write(path, bytes).unwrap();
        self.tally.damaged_records += 1;
    }

    /// Deletes a pod and its claim without any call from the kubelet.
    fn abandon(&mut self) {
        let at = self.dice.below(self.workloads.len().max(1));
        if let Some(workload) = self.workloads.get_mut(at).filter(|workload| workload.is_running()) {
            workload.phase = Phase::Gone;
            self.host.delete_claim(&workload.claim);
            self.tally.abandoned += 1;
        }
    }

    fn drain(&mut self) {
        self.recover();
        for at in 0..self.workloads.len() {
            if !matches!(std::mem::replace(&mut self.workloads[at].phase, Phase::Gone), Phase::Gone) {
                self.make(&[Call::Unprepare(at)], None);
            }
        }
        // A new plugin sweeps abandoned claims at once, while the old one could take a minute.
        self.finish_resets();
        self.restart(|_| {});
        model::wait_until_the_node_is_as_new(&self.host);
        self.workloads.clear();
    }
}

#[test]
fn no_interleaving_of_calls_kills_reboots_and_faults_breaks_an_invariant() {
    let (seed, steps, host) = (setting("SEED", 1), setting("STEPS", 150), host_with("h100", 3));
    host.sim()
        .partition(OPERATORS_GPU, OPERATORS_LAYOUT)
        .and_then(|()| host.sim().set_iommu(Iommu::Legacy))
        .unwrap();
    let mut simulation = Simulation {
        plugin: Some(host.start(&FLAGS)),
        mps: Some(MpsPod::start(&host)),
        device_plugin: None,
        had_device_plugin: false,
        is_scan_behind: false,
        host,
        dice: Dice(seed),
        workloads: Vec::new(),
        claims_made: 0,
        repairs: 0,
        is_troubled: false,
        is_emptied: false,
        tally: Tally::default(),
    };
    println!("SEED={seed}");
    let mut step = 0;
    while step < steps || !simulation.tally.is_varied() {
        step += 1;
        assert!(step <= steps + 1000, "the run is too tame to show anything: {:?}", simulation.tally);
        print!("step {step}: ");
        // Force one driver reload, since it is so rare that a short run would often miss it.
        simulation.step((step == 100).then_some(0));
    }
    simulation.drain();
    println!("seed {seed}, {step} steps: {:?}", simulation.tally);
}
