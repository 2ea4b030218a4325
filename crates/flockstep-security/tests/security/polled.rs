//! The handshake and the cipher, on a wire that takes a few bytes at a time.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};

use flockstep_security::{Handshake, HandshakeError, Protocol, Security};

use crate::{assert_says, credentials, pairs};

const PROTOCOL: Protocol = Protocol::new("test", "1");

/// Both directions of a connection, as the end `side` sees them.
#[derive(Default)]
struct Wire {
    side: usize,
    queues: [VecDeque<u8>; 2],
    capacity: usize,
    overheard: Vec<u8>,
}

impl Wire {
    fn at(&mut self, side: usize) -> &mut Self {
        self.side = side;
        self
    }

    fn has_carried(&self, bytes: &[u8]) -> bool {
        self.overheard.windows(bytes.len()).any(|window| window == bytes)
    }
}

impl Read for Wire {
    fn read(&mut self, space: &mut [u8]) -> io::Result<usize> {
        let read = self.queues[1 - self.side].read(space)?;
        if read > 0 { Ok(read) } else { Err(ErrorKind::WouldBlock.into()) }
    }
}

impl Write for Wire {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let queue = &mut self.queues[self.side];
        let bytes = &bytes[..bytes.len().min(self.capacity.saturating_sub(queue.len()))];
        queue.extend(bytes);
        self.overheard.extend(bytes);
        if bytes.is_empty() { Err(ErrorKind::WouldBlock.into()) } else { Ok(bytes.len()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

type Outcome = Result<Handshake, HandshakeError>;

fn open(ends: [Handshake; 2], capacity: usize) -> ([Outcome; 2], Wire) {
    let mut wire = Wire { capacity, ..Wire::default() };
    let mut ends = ends.map(|end| (end, Ok(false)));
    for side in [0, 1].repeat(1000) {
        if let (end, outcome @ Ok(false)) = &mut ends[side] {
            *outcome = end.advance(wire.at(side));
        }
    }
    let finish = |(end, outcome): (_, Result<bool, HandshakeError>)| {
        outcome?.then_some(end).ok_or(HandshakeError::TimedOut)
    };
    (ends.map(finish), wire)
}

fn ends(dialler: &Security, listener: &Security) -> [Handshake; 2] {
    [Handshake::dial(dialler, PROTOCOL), Handshake::accept(listener, PROTOCOL)]
}

#[test]
fn only_ends_that_belong_together_open_and_the_dialler_learns_why_not() {
    for (dialler, listener, cause) in pairs() {
        let capacity = if cause.is_some() { 1 << 16 } else { 7 };
        let ([dialled, accepted], wire) = open(ends(&dialler, &listener), capacity);
        let mut secrets = dialler.secret().into_iter().chain(listener.secret());
        assert!(!secrets.any(|secret| wire.has_carried(secret.expose().as_bytes())));
        match (cause, dialled) {
            (None, dialled) => {
                let ciphers = [dialled, accepted].map(|it| it.unwrap().into_cipher().is_some());
                assert_eq!(ciphers, [listener.has_tls(); 2]);
            }
            (Some(cause), dialled) => {
                let error = dialled.expect_err(cause);
                assert!(error.is_refusal() && accepted.is_err(), "{error}");
                assert_says(error, cause);
            }
        }
    }
}

#[test]
fn another_version_or_another_kind_of_port_is_named_at_both_ends() {
    let (_folder, files) = credentials();
    for security in [Security::default(), files.load().unwrap()] {
        for (other, words) in [
            (Protocol::new("test", "2"), ["version 2 and this program has 1", "version 1 and"]),
            (Protocol::new("else", "1"), ["a `else` port, not a `test`", "a `test` port"]),
        ] {
            let ends = [Handshake::dial(&security, PROTOCOL), Handshake::accept(&security, other)];
            for (outcome, words) in open(ends, 1 << 16).0.into_iter().zip(words) {
                assert_says(outcome.unwrap_err(), words);
            }
        }
    }
}

#[test]
fn random_bytes_open_nothing() {
    let (_folder, files) = credentials();
    let (tls, mut random) = (files.load().unwrap(), fastrand::Rng::with_seed(0));
    for security in [Security::default(), tls.without_tls(), tls] {
        for start in [&b""[..], b"FLOCKSTP", b"\x16", b"\x16\x03\x01\x00\x40\x01"].repeat(50) {
            let mut wire = Wire { capacity: 1 << 16, ..Wire::default() };
            wire.queues[1].extend(start);
            wire.queues[1].extend((0..200).map(|_| random.u8(..)));
            let outcome = Handshake::accept(&security, PROTOCOL).advance(&mut wire);
            assert!(!matches!(outcome, Ok(true)));
        }
    }
}

#[test]
fn a_cipher_hides_a_stream_delivers_what_it_reports_and_notices_a_change() {
    let (_folder, files) = credentials();
    let security = files.load().unwrap();
    let (opened, mut wire) = open(ends(&security, &security), 1 << 16);
    let [mut sender, mut receiver] = opened.map(|it| it.unwrap().into_cipher().unwrap());
    let mut random = fastrand::Rng::with_seed(1);
    let mut stream = vec![0; 600_000];
    random.fill(&mut stream);

    let (mut sent, mut received) = (0, Vec::<u8>::new());
    while received.len() < stream.len() {
        wire.capacity = 1 << random.u8(..19);
        let (one, other) = stream[sent..].split_at(random.usize(..=stream.len() - sent));
        sent += sender.write(wire.at(0), &mut [one, other].map(IoSlice::new)).unwrap();
        while !wire.queues[0].is_empty() || receiver.has_more() {
            let mut space = vec![0; random.usize(1..40_000)];
            let at = random.usize(..space.len());
            let (one, other) = space.split_at_mut(at);
            match receiver.read(wire.at(1), &mut [one, other].map(IoSliceMut::new)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                read => received.extend(&space[..read.unwrap()]),
            }
        }
        assert!(received.len() >= sent, "bytes that were reported are still held back");
    }
    assert!(received == stream && !wire.has_carried(&stream[..16]));

    wire.capacity = 1 << 16;
    sender.write(wire.at(0), &mut [IoSlice::new(b"a gradient")]).unwrap();
    wire.queues[0][8] ^= 1;
    let error = receiver.read(wire.at(1), &mut [IoSliceMut::new(&mut [0; 64])]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidData);
}
