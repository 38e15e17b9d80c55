/// musl's own is slow with threads.
#[cfg(target_env = "musl")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // Where the system gives them unasked, they would multiply that allocator's memory. Old kernels lack the call.
    if cfg!(target_env = "musl") {
        _ = nix::sys::prctl::set_thp_disable(true);
    }
    mqrun::cli::main()
}
