fn main() -> std::process::ExitCode {
    fedmpi::cli::main(&fedmpi::run::Registries::default())
}
