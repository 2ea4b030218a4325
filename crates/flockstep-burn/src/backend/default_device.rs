//! Makes the CPU Burn's default device, unless the user has set `BURN_DEVICE`.
//!
//! Burn loads an optimizer's state on its default device, and moves it at the next step. With a GPU
//! backend compiled in, that is the first GPU: every worker of a host would fill it, and a CPU
//! worker on a host with none would panic. The variable is the only way to say otherwise, and it can
//! be set safely only before there are threads.

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = prefer_the_cpu;

extern "C" fn prefer_the_cpu() {
    if std::env::var_os("BURN_DEVICE").is_none() {
        // SAFETY: `main` has not begun, so no other thread reads the environment.
        unsafe { std::env::set_var("BURN_DEVICE", "flex") };
    }
}
