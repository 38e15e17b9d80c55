fn main() -> std::process::ExitCode {
    mqrun::cli::main()
}
