//! The `plugcell` command.

fn main() -> std::process::ExitCode {
    plugcell::init();
    plugcell::cli::main()
}
