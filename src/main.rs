fn main() -> std::process::ExitCode {
    fedmpi::Program::default().main()
}
