//! The packets that pass a test's own host.

use std::os::fd::OwnedFd;

use rustix::net::sockopt::set_socket_recv_buffer_size_force;
use rustix::net::{AddressFamily, SocketFlags, SocketType, eth, socket_with};

use super::Host;

/// More than a short run sends.
const BUFFER_BYTES: usize = 64 << 20;

/// Has the kernel keep a copy of each packet, in both directions.
#[derive(Debug)]
pub struct Capture(OwnedFd);

impl Capture {
    /// Starts to capture on all of `host`'s interfaces.
    pub fn start(host: &Host) -> Self {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let open = || socket_with(AddressFamily::PACKET, SocketType::RAW, flags, Some(eth::ALL));
        let socket = host.enter(open).unwrap();
        set_socket_recv_buffer_size_force(&socket, BUFFER_BYTES).unwrap();
        Self(socket)
    }

    /// The packets so far, one after another, with the text in them intact.
    pub fn text(self) -> String {
        let (mut text, mut packet) = (String::new(), vec![0; 1 << 17]);
        while let Ok(bytes) = rustix::io::read(&self.0, &mut packet[..]) {
            text += &String::from_utf8_lossy(&packet[..bytes]);
        }
        text
    }
}
