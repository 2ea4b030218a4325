//! Trains the digits.

// Burn frees and allocates its tensors at every step, and this allocator keeps the memory.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    flockstep::main(digits::factory())
}
