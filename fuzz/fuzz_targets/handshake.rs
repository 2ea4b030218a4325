//! Whatever the other end sends, a handshake that asks for a secret must neither panic nor open.

#![no_main]

use std::io::{self, Read, Write};
use std::sync::LazyLock;

use flockstep_security::{Handshake, Protocol, Secret, Security};

static SECURITY: LazyLock<Security> =
    LazyLock::new(|| Security::with_secret(Secret::generate().unwrap()));

struct Peer<'a>(&'a [u8]);

impl Read for Peer<'_> {
    fn read(&mut self, space: &mut [u8]) -> io::Result<usize> {
        self.0.read(space)
    }
}

impl Write for Peer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for start in [Handshake::accept, Handshake::dial] {
        assert!(start(&SECURITY, Protocol::new("data", "1")).advance(&mut Peer(bytes)).is_err());
    }
});
