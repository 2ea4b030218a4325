//! This host's addresses, and the choice among them.

use std::net::{IpAddr, Ipv4Addr};

use super::{NetworkError, names_loopback};

#[derive(Debug, Default)]
pub struct Host {
    /// Each address of each interface, with IPv4 first.
    pub(super) interfaces: Vec<(String, IpAddr)>,
    /// The interface of the default route.
    pub(super) gateway: Option<String>,
}

/// This host's name.
pub fn name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().into()
}

impl Host {
    pub fn survey() -> Result<Self, NetworkError> {
        let found = if_addrs::get_if_addrs().map_err(NetworkError::Survey)?;
        let found = found.into_iter().filter(|found| !found.is_link_local());
        let mut interfaces = Vec::from_iter(found.map(|found| (found.name, found.addr.ip())));
        interfaces.sort_by_key(|(_, ip)| ip.is_ipv6());
        let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
        Ok(Self { interfaces, gateway: default_interface(&routes) })
    }

    /// The addresses on which a listener on the `wildcard` is reached.
    pub(super) fn limited_to(mut self, wildcard: IpAddr) -> Self {
        self.interfaces.retain(|(_, ip)| ip.is_ipv4() || wildcard.is_ipv6());
        self
    }

    /// The address that other hosts most likely reach, if they know this one as `known_as`, or
    /// else by its name.
    pub fn address(&self, known_as: Option<&str>) -> Result<IpAddr, NetworkError> {
        let names = known_as.into_iter().map(str::to_owned).chain([name()]);
        self.pick(&Vec::from_iter(names.flat_map(|name| super::resolve(&name))))
    }

    /// The first of the `named` addresses that is this host's, else that of the default route, else
    /// that of the only interface. It is loopback only on a host that has no other.
    pub(super) fn pick(&self, named: &[IpAddr]) -> Result<IpAddr, NetworkError> {
        let outer = Vec::from_iter(self.interfaces.iter().filter(|(_, ip)| !ip.is_loopback()));
        let Some((first, _)) = outer.first() else { return Ok(Ipv4Addr::LOCALHOST.into()) };
        let on = |interface: &String| outer.iter().find(|(name, _)| name == interface);
        let only = outer.iter().all(|(name, _)| name == first).then_some(first);
        let found = named.iter().find_map(|named| outer.iter().find(|(_, ip)| ip == named));
        let found = found.or(self.gateway.as_ref().and_then(on)).or(only.and_then(on));
        found.map(|(_, ip)| *ip).ok_or_else(|| NetworkError::Ambiguous {
            found: outer.iter().map(|(name, ip)| format!("{ip} on {name}")).collect(),
        })
    }

    /// The address of the interface or the host called `name`.
    pub(super) fn find(
        &self,
        name: &str,
        resolve: impl FnOnce(&str) -> Vec<IpAddr>,
    ) -> Result<IpAddr, String> {
        if let Some((_, ip)) = self.interfaces.iter().find(|(interface, _)| interface == name) {
            return Ok(*ip);
        }
        let resolved = resolve(name);
        let usable = resolved.iter().find(|ip| !ip.is_loopback() || names_loopback(name));
        usable.copied().ok_or_else(|| {
            let all = self.interfaces.iter().map(|(name, ip)| format!("{name} ({ip})"));
            let all = Vec::from_iter(all).join(", ");
            match resolved.first() {
                Some(ip) => format!(
                    "that name means {ip} here, which no other host reaches; the interfaces are {all}"
                ),
                None => format!("no host has that name, and the interfaces are {all}"),
            }
        })
    }
}

/// The interface of the cheapest default route in `routes`, the text of `/proc/net/route`.
pub(super) fn default_interface(routes: &str) -> Option<String> {
    let defaults =
        routes.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [interface, "00000000", _, _, _, _, metric, "00000000", ..] => {
                Some((metric.parse::<u32>().ok()?, interface))
            }
            _ => None,
        });
    defaults.min().map(|(_, interface)| interface.into())
}
