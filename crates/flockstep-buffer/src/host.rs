//! How much memory this process can have.

use std::fs;

/// The bytes of memory in this host, or in this container if it has fewer.
pub fn host_memory() -> Option<u64> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let total = info.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"))?;
    let total = total.trim().parse::<u64>().ok()?.checked_mul(1024)?;
    // It reads `max` where there is no limit.
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok();
    Some(limit.and_then(|limit| limit.trim().parse().ok()).map_or(total, |limit| total.min(limit)))
}
