//! How much memory this process can have.

use std::fs;
use std::path::{Path, PathBuf};

/// The bytes of memory in this host, or in this container if it has fewer.
pub fn host_memory() -> Option<u64> {
    limits().map(|(limit, _)| limit).chain(field("/proc/meminfo", "MemTotal:")).min()
}

/// As many of those as could be had now.
pub fn free_memory() -> Option<u64> {
    let left = limits().map(|(limit, group)| {
        let stat = fs::read_to_string(group.join("memory.stat")).unwrap_or_default();
        // The rest of its use is the page cache, which gives way.
        let held = stat.lines().filter_map(|line| line.split_once(' '));
        let held = held.filter(|(name, _)| ["anon", "rss", "shmem"].contains(name));
        limit.saturating_sub(held.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum())
    });
    left.chain(field("/proc/meminfo", "MemAvailable:")).min()
}

/// The most bytes that process `pid` has had in memory.
pub fn peak_memory(pid: u32) -> Option<u64> {
    field(&format!("/proc/{pid}/status"), "VmHWM:")
}

fn field(file: &str, name: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    let kibibytes = text.lines().find_map(|line| line.strip_prefix(name)?.strip_suffix("kB"))?;
    kibibytes.trim().parse::<u64>().ok()?.checked_mul(1024)
}

/// The limit of each control group that this process is in, such as a container's or a job's.
fn limits() -> impl Iterator<Item = (u64, PathBuf)> {
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let versions = [("::/", "", "memory.max"), (":memory:/", "memory", "memory.limit_in_bytes")];
    let files = versions.into_iter().flat_map(|(mark, mount, file)| {
        let own = own.lines().find_map(|line| Some(line.split_once(mark)?.1)).unwrap_or_default();
        let mount = Path::new("/sys/fs/cgroup").join(mount);
        Path::new(own).ancestors().map(move |group| (mount.join(group), file))
    });
    Vec::from_iter(files).into_iter().filter_map(|(group, file)| {
        // Where there is no limit, it reads `max`, or more than any host has.
        Some((fs::read_to_string(group.join(file)).ok()?.trim().parse().ok()?, group))
    })
}
