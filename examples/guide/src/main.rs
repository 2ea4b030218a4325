//! Trains with Flockstep's command line: `cargo run --release -p guide -- run --workers 2`.

mod workload;

fn main() -> std::process::ExitCode {
    flockstep::main(workload::factory())
}
