//! Links `gpu-dra-hook` statically, and only it.
//!
//! The hook runs on the host, whose libc is unknown, while the plugin must be dynamic to load NVML.
//! Cargo can't set `crt-static` for one binary, and `cargo install` reads no project configuration.
//! So the hook gets `-static-pie`, and a directory in which each shared library that Rust asks for
//! is a linker script that names the static one.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    let scripts = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    fs::write(scripts.join("libc.so"), "GROUP(-l:libc.a -lgcc -lgcc_eh)\n")?;
    fs::write(scripts.join("libgcc_s.so"), "GROUP(-lgcc_eh -lgcc)\n")?;
    for library in ["dl", "m", "pthread", "rt", "util"] {
        fs::write(scripts.join(format!("lib{library}.so")), format!("INPUT(-l:lib{library}.a)\n"))?;
    }
    let search = format!("-L{}", scripts.display());
    for argument in ["-static-pie", "-Wl,--no-dynamic-linker", &search] {
        println!("cargo::rustc-link-arg-bin=gpu-dra-hook={argument}");
    }
    Ok(())
}
