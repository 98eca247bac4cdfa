fn main() -> std::process::ExitCode {
    winseal::cli::main()
}
