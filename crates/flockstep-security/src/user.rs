//! Which user is at the other end of a TCP connection within this host, by the kernel's word.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use crate::HandshakeError;

const ROOT: u32 = 0;
/// The kernel lists sockets a page at a time, and may pass over one while others come and go.
const READINGS: usize = 3;

/// Fails unless the socket at `peer` that is connected to `own` is open, and this user's or root's.
pub(crate) fn check(own: SocketAddr, peer: SocketAddr) -> Result<(), HandshakeError> {
    for _ in 0..READINGS {
        match owner(peer, own).map_err(HandshakeError::Io)? {
            Some(user) if [ROOT, rustix::process::geteuid().as_raw()].contains(&user) => {
                return Ok(());
            }
            Some(_) => return Err(HandshakeError::OtherUser),
            None => {}
        }
    }
    Err(HandshakeError::Closed)
}

fn owner(local: SocketAddr, remote: SocketAddr) -> io::Result<Option<u32>> {
    // An IPv6 socket can reach an IPv4 port, and gRPC's own clients do so.
    let widened = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().into(),
        ip => ip,
    };
    let forms: [(_, &dyn Fn(IpAddr) -> IpAddr); 2] =
        [("/proc/net/tcp", &|ip| ip.to_canonical()), ("/proc/net/tcp6", &widened)];
    for (path, form) in forms {
        let table = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound && path.ends_with('6') => continue,
            table => table.map_err(|error| io::Error::other(format!("{path}: {error}")))?,
        };
        let [local, remote] = [local, remote].map(|end| listed(form(end.ip()), end.port()));
        for line in BufReader::new(table).lines() {
            if let Some(user) = user_in(&line?, &local, &remote) {
                return Ok(Some(user));
            }
        }
    }
    Ok(None)
}

fn user_in(line: &str, local: &str, remote: &str) -> Option<u32> {
    let mut fields = line.split_ascii_whitespace();
    if (fields.nth(1)?, fields.next()?) != (local, remote) {
        return None;
    }
    // A socket that its process has closed has no inode, and is listed as root's.
    let (user, inode) = (fields.nth(4)?, fields.nth(1)?);
    user.parse().ok().filter(|_| inode != "0")
}

/// An address as the tables have it.
fn listed(ip: IpAddr, port: u16) -> String {
    let bytes = match ip {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    };
    let words = bytes.as_chunks().0.iter().map(|&word| format!("{:08X}", u32::from_ne_bytes(word)));
    format!("{}:{port:04X}", String::from_iter(words))
}

#[cfg(test)]
mod tests {
    use std::net::{Shutdown, TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_socket_has_an_owner_until_it_is_closed() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let client = TcpStream::connect(address).unwrap();
        let (_accepted, peer) = listener.accept().unwrap();
        assert_eq!(owner(peer, address).unwrap(), Some(rustix::process::geteuid().as_raw()));
        client.shutdown(Shutdown::Write).unwrap();
        check(address, peer).unwrap();
        drop(client);
        assert!(matches!(check(address, peer), Err(HandshakeError::Closed)));
    }
}
