//! Slurm's compressed lists of hosts, such as `gpu[007-009,012],rack[1-2]-n[1-4]`.

/// The first host of `list`, unless that part of it is malformed.
pub(super) fn first(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list.trim());
    loop {
        let end = rest.find(['[', ']', ',', ' ']).unwrap_or(rest.len());
        host += &rest[..end];
        let Some(bracketed) = rest[end..].strip_prefix('[') else {
            return Some(host).filter(|host| !host.is_empty() && !rest[end..].starts_with(']'));
        };
        let (ranges, after) = bracketed.split_once(']')?;
        let number = ranges.split([',', '-']).next()?;
        if number.is_empty() || !number.bytes().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        host += number;
        rest = after;
    }
}
