//! The commands that the simulated `nvidia-smi` accepts.

pub const USAGE: &str = "the simulator knows `nvidia-smi`, `nvidia-smi -L`, `nvidia-smi -r [-i GPUS]`, \
                     `nvidia-smi -i GPUS -c MODE`, `nvidia-smi compute-policy [-i GPUS] --list|--set-timeslice=N` and \
                     `nvidia-smi --query-gpu=FIELDS --format=csv,noheader,nounits`";
