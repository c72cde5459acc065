//! The simulated `nvidia-modprobe`. Run chrooted to a simulated node, it loads that node's `nvidia-uvm`.

#[path = "../src/model/mod.rs"]
pub mod model;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    if std::env::args().skip(1).ne(["-u", "-c=0"]) {
        return Err("the simulator knows only `nvidia-modprobe -u -c=0`".into());
    }
    let loaded = model::state::State::update("/".as_ref(), |state| {
        state.uvm_loaded = state.loaded.is_some();
        state.uvm_loaded
    })?;
    if loaded { Ok(()) } else { Err("the nvidia module is not loaded".into()) }
}
