//! The text of a node's state file.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::event::Event;
use super::fabric::Fabric;
use super::fabric_manager::FabricManager;
use super::mig::{Instance, Mig};
use super::pci::{Function, Iommu, Pci};
use super::power::Power;
use super::profile::Profile;
use super::sharing::{Process, Settings};
use super::state::{Fault, Gpu, Latency, State};

impl State {
    /// The reverse of `to_string`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut lines = text.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let ["node", id, profile, boot_id, installed, loaded, uvm_loaded] = lines.next()?[..] else {
            return None;
        };
        let mut card = Profile::named(profile).ok();
        let mut state = Self {
            boot_id: boot_id.into(),
            loaded: read_optional(loaded)?,
            uvm_loaded: uvm_loaded.parse().ok()?,
            ..Self::new(id.into(), installed.into(), profile)
        };
        for line in lines {
            match line[..] {
                ["gpu", uuid, minor, bus, lost, busy, enabled, pending] => state.gpus.push(Gpu {
                    bus: bus.parse().ok()?,
                    lost: lost.parse().ok()?,
                    busy: busy.parse().ok()?,
                    mig: Mig {
                        enabled: enabled.parse().ok()?,
                        pending: pending.parse().ok()?,
                        ..Mig::default()
                    },
                    ..Gpu::new(card?, uuid.into(), minor.parse().ok()?)
                }),
                ["card", ref words @ ..] => card = Some(Profile::parse(&words.join(" "))?),
                ["slot", domain, slot] => {
                    let gpu = state.gpus.last_mut()?;
                    (gpu.domain, gpu.slot) = (domain.parse().ok()?, slot.parse().ok()?);
                }
                ["topology", root, numa_node] => {
                    state.gpus.last_mut()?.topology = Some((root.into(), numa_node.parse().ok()?));
                }
                ["pci", group, virtual_functions, has_vm, boots_on_vfio, ref functions @ ..] => {
                    let function = |pair: &[&str]| {
                        Some(Function {
                            driver: read_optional(pair[0])?,
                            driver_override: read_optional(pair.get(1)?)?,
                        })
                    };
                    state.gpus.last_mut()?.pci = Pci {
                        functions: functions.chunks(2).map(function).collect::<Option<_>>()?,
                        group: read_optional(group)?,
                        virtual_functions: virtual_functions.parse().ok()?,
                        has_vm: has_vm.parse().ok()?,
                        boots_on_vfio: boots_on_vfio.parse().ok()?,
                    };
                }
                ["iommu", kind] => state.iommu = kind.parse().ok()?,
                ["fabric-manager", service, ref active @ ..] => {
                    let active = active.iter().map(|id| id.parse().ok()).collect::<Option<_>>()?;
                    state.fabric_manager = Some(FabricManager { service: service.parse().ok()?, active });
                }
                ["own-fabric", phase] => state.gpus.last_mut()?.fabric_phase = Some(phase.parse().ok()?),
                ["latency", wake, mig] => {
                    state.latency = Latency { wake_ms: wake.parse().ok()?, mig_ms: mig.parse().ok()? };
                }
                ["module", name] => state.extra_modules.push(name.into()),
                ["instance", id, shape, start, busy, ref computes @ ..] => {
                    let compute = |pair: &[&str]| Some((pair[0].parse().ok()?, pair.get(1)?.parse().ok()?));
                    let instance = Instance {
                        shape: Some(card?.shape(shape)?),
                        start: start.parse().ok()?,
                        computes: computes.chunks(2).map(compute).collect::<Option<_>>()?,
                        busy: busy.parse().ok()?,
                    };
                    state.gpus.last_mut()?.mig.instances.insert(id.parse().ok()?, instance);
                }
                ["fault", call, effect, gpu] => {
                    state.faults.push(Fault {
                        call: call.into(),
                        effect: effect.parse().ok()?,
                        gpu: read_optional(gpu)?,
                    });
                }
                ["fabric", phase, cluster, clique, channels] => {
                    let (phase, cluster) = (phase.parse().ok()?, cluster.parse().ok()?);
                    state.fabric = Fabric {
                        phase,
                        cluster,
                        clique: clique.parse().ok()?,
                        channels: channels.parse().ok()?,
                    };
                }
                ["remap", pending, failed] => {
                    let gpu = state.gpus.last_mut()?;
                    (gpu.remap_pending, gpu.remap_failed) = (pending.parse().ok()?, failed.parse().ok()?);
                }
                ["nvlink", wiring] => state.nvlink = wiring.parse().ok()?,
                ["mps-crashes", count] => state.mps.crashes = count.parse().ok()?,
                ["mps-refusal", ref words @ ..] => state.mps.refusal = Some(words.join(" ")),
                ["settings", mode, slice] => {
                    state.gpus.last_mut()?.settings =
                        Settings { compute_mode: mode.parse().ok()?, time_slice: slice.parse().ok()? };
                }
                [list @ ("process" | "graphics"), pid, memory, utilization, instance] => {
                    let gpu = state.gpus.last_mut()?;
                    if list == "process" { &mut gpu.processes } else { &mut gpu.graphics_processes }.push(
                        Process {
                            pid: pid.parse().ok()?,
                            memory_mib: memory.parse().ok()?,
                            utilization: utilization.parse().ok()?,
                            instance: read_optional(instance)?,
                        },
                    )
                }
                ["power", watts, graphics, memory] => {
                    let clocks = |text: &str| {
                        text.split_once("..").and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()))
                    };
                    state.gpus.last_mut()?.power = Power {
                        watts: watts.parse().ok()?,
                        graphics_mhz: clocks(graphics),
                        memory_mhz: clocks(memory),
                    };
                }
                ["memory-limit", bytes, ref cgroup @ ..] => {
                    state.gpus.last_mut()?.memory_limits.insert(cgroup.join(" "), bytes.parse().ok()?);
                }
                ["leaked", mib] => state.gpus.last_mut()?.leaked_mib = mib.parse().ok()?,
                ["resets", count] => state.gpus.last_mut()?.resets = count.parse().ok()?,
                ["persistence"] => state.gpus.last_mut()?.persistence = true,
                ["outlasts-resets"] => state.gpus.last_mut()?.outlasts_resets = true,
                ["unlisted"] => state.gpus.last_mut()?.unlisted = true,
                ["recovery-action", action] => {
                    state.gpus.last_mut()?.recovery_action = action.parse().ok()?
                }
                ["event", gpu, kind, code, instance] => state.events.push(Event {
                    gpu: gpu.parse().ok()?,
                    kind: kind.parse().ok()?,
                    code: code.parse().ok()?,
                    instance: read_optional(instance)?,
                }),
                _ => return None,
            }
        }
        Some(state)
    }
}

impl Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { id, boot_id, installed, loaded, uvm_loaded, .. } = self;
        let name = self.gpus.first().map_or("-", |gpu| gpu.profile.name);
        let mut card = Profile::named(name).ok();
        writeln!(f, "node {id} {name} {boot_id} {installed} {} {uvm_loaded}", show_optional(loaded))?;
        let Fabric { phase, cluster, clique, channels } = self.fabric;
        writeln!(f, "fabric {} {cluster} {clique} {channels}", phase.name())?;
        writeln!(f, "nvlink {}\nmps-crashes {}", self.nvlink.name(), self.mps.crashes)?;
        self.mps.refusal.iter().try_for_each(|message| writeln!(f, "mps-refusal {message}"))?;
        if self.latency != Latency::default() {
            writeln!(f, "latency {} {}", self.latency.wake_ms, self.latency.mig_ms)?;
        }
        if self.iommu != Iommu::Off {
            writeln!(f, "iommu {}", self.iommu.name())?;
        }
        if let Some(FabricManager { service, active }) = &self.fabric_manager {
            writeln!(
                f,
                "fabric-manager {}{}",
                service.name(),
                String::from_iter(active.iter().map(|id| format!(" {id}")))
            )?;
        }
        self.extra_modules.iter().try_for_each(|name| writeln!(f, "module {name}"))?;
        for gpu in &self.gpus {
            let Gpu {
                uuid,
                minor,
                bus,
                lost,
                busy,
                remap_pending,
                remap_failed,
                settings,
                processes,
                mig,
                ..
            } = gpu;
            // A GPU is of the same model as the one before it, unless this line comes between.
            if card.replace(gpu.profile) != Some(gpu.profile) {
                writeln!(f, "card {}", gpu.profile)?;
            }
            writeln!(f, "gpu {uuid} {minor} {bus} {lost} {busy} {} {}", mig.enabled, mig.pending)?;
            if (gpu.domain, gpu.slot) != (0, 0) {
                writeln!(f, "slot {} {}", gpu.domain, gpu.slot)?;
            }
            if gpu.pci != Pci::default() {
                let Pci { functions, group, virtual_functions, has_vm, boots_on_vfio } = &gpu.pci;
                let words =
                    functions.iter().flat_map(|own| [&own.driver, &own.driver_override]).map(show_optional);
                let (group, functions) = (show_optional(group), Vec::from_iter(words).join(" "));
                writeln!(f, "pci {group} {virtual_functions} {has_vm} {boots_on_vfio} {functions}")?;
            }
            gpu.topology
                .iter()
                .try_for_each(|(root, numa_node)| writeln!(f, "topology {root} {numa_node}"))?;
            gpu.fabric_phase.iter().try_for_each(|phase| writeln!(f, "own-fabric {}", phase.name()))?;
            let flags = [
                ("unlisted", gpu.unlisted),
                ("persistence", gpu.persistence),
                ("outlasts-resets", gpu.outlasts_resets),
            ];
            flags.iter().filter(|(_, is_set)| *is_set).try_for_each(|(name, _)| writeln!(f, "{name}"))?;
            let numbers = [
                ("recovery-action", gpu.recovery_action),
                ("leaked", gpu.leaked_mib),
                ("resets", gpu.resets),
            ];
            numbers
                .iter()
                .filter(|(_, number)| *number != 0)
                .try_for_each(|(name, number)| writeln!(f, "{name} {number}"))?;
            if gpu.power != Power::default() {
                let [graphics, memory] = [gpu.power.graphics_mhz, gpu.power.memory_mhz]
                    .map(|clocks| show_optional(&clocks.map(|(min, max)| format!("{min}..{max}"))));
                writeln!(f, "power {} {graphics} {memory}", gpu.power.watts)?;
            }
            gpu.memory_limits
                .iter()
                .try_for_each(|(cgroup, bytes)| writeln!(f, "memory-limit {bytes} {cgroup}"))?;
            writeln!(f, "remap {remap_pending} {remap_failed}")?;
            writeln!(f, "settings {} {}", settings.compute_mode, settings.time_slice)?;
            for (list, processes) in [("process", processes), ("graphics", &gpu.graphics_processes)] {
                for Process { pid, memory_mib, utilization, instance } in processes {
                    writeln!(f, "{list} {pid} {memory_mib} {utilization} {}", show_optional(instance))?;
                }
            }
            for (id, Instance { shape, start, computes, busy }) in &mig.instances {
                let computes: String =
                    computes.iter().map(|(id, slices)| format!(" {id} {slices}")).collect();
                writeln!(
                    f,
                    "instance {id} {} {start} {busy}{computes}",
                    shape.map_or("-", |shape| shape.name)
                )?;
            }
        }
        for Fault { call, effect, gpu } in &self.faults {
            writeln!(f, "fault {call} {} {}", effect, show_optional(gpu))?;
        }
        self.events.iter().try_for_each(|Event { gpu, kind, code, instance }| {
            writeln!(f, "event {gpu} {kind} {code} {}", show_optional(instance))
        })
    }
}

fn show_optional(value: &Option<impl Display>) -> String {
    value.as_ref().map_or("-".into(), ToString::to_string)
}

fn read_optional<T: FromStr>(word: &str) -> Option<Option<T>> {
    if word == "-" { Some(None) } else { word.parse().ok().map(Some) }
}
