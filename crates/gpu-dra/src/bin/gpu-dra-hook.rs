//! The static OCI hook. It is built with the plugin, so that one install gives both.

fn main() -> std::process::ExitCode {
    hook::main()
}
