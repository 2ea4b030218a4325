//! A mock peer that breaks the protocol, beside a real one that must not suffer for it.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use flockstep_core::config::Transport;
use flockstep_core::message::comm::Tag;
use flockstep_security::{Handshake, Protocol, Security};

use crate::link::wire::{Decoder, Frame, Offer, PROTOCOL, Piece};
use crate::plan::StreamId;
use crate::{CommConfig, CommError, Communicator, Peer, ReduceOp, RunId, WorkerId, check_decoder};

const RUN: RunId = RunId(3);
const MOCK: WorkerId = WorkerId(9);
const PATIENCE: Duration = Duration::from_secs(30);
const STREAM: StreamId = StreamId { stage: 2, part: 0, node: 0 };

fn worker(id: u32) -> Communicator {
    let mut config = CommConfig::new(RUN, WorkerId(id));
    (config.transport, config.link_timeout) = (Transport::Tcp, 2 * PATIENCE);
    Communicator::bind(config).unwrap()
}

fn encode(frames: &[Frame]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.write(&mut bytes));
    bytes
}

struct Mock(TcpStream, Decoder);

impl Mock {
    fn connect(to: Peer) -> Self {
        let stream = TcpStream::connect(to.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(stream, Decoder::default())
    }

    fn greet(to: Peer) -> (Self, Frame) {
        let mut mock = Self::connect(to);
        assert!(Handshake::dial(&Security::default(), PROTOCOL).advance(&mut mock.0).unwrap());
        mock.send(&encode(&[Frame::Hello { run: RUN, from: MOCK, to: to.id }]));
        let answer = mock.next().unwrap();
        (mock, answer)
    }

    /// The other end may close before it has all of `bytes`.
    fn send(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes);
    }

    /// The next frame, or `None` once the other end has closed.
    fn next(&mut self) -> Option<Frame> {
        loop {
            match self.1.next().unwrap() {
                Some(Piece::Frame(frame)) => return Some(frame),
                Some(Piece::Payload(_)) => {}
                None => match self.0.read(self.1.space()) {
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => panic!("hangs"),
                    Ok(0) | Err(_) => return None,
                    Ok(bytes) => self.1.filled(bytes),
                },
            }
        }
    }

    /// The next announcement, turned into that of the task's sender.
    fn mirror(&mut self) -> (Tag, Offer) {
        loop {
            if let Frame::Open { tag, offer } = self.next().unwrap() {
                return (tag, Offer { streams: STREAM.fingerprint(400), ..offer });
            }
        }
    }
}

#[test]
fn a_bad_frame_closes_its_own_link_and_no_other() {
    type Script = fn(Tag, Offer) -> Vec<u8>;
    fn data(tag: Tag, bytes: usize) -> Vec<u8> {
        [encode(&[Frame::Data { tag, stream: STREAM, bytes }]), vec![0; bytes]].concat()
    }
    fn open(tag: Tag, offer: Offer) -> Vec<u8> {
        encode(&[Frame::Open { tag, offer }])
    }
    let scripts: [(&str, Script); 12] = [
        ("a header of 4294967295 bytes", |_, _| vec![255; 64]),
        ("malformed", |_, _| vec![3, 0, 0, 0, 200, 1, 2]),
        ("closed the connection", |tag, offer| open(tag, offer)[..9].to_vec()),
        ("closed the connection", |tag, offer| [open(tag, offer), data(tag, 399)].concat()),
        ("a chunk of 1099511627776 bytes", |tag, _| {
            encode(&[Frame::Data { tag, stream: STREAM, bytes: 1 << 40 }])
        }),
        ("not in the plan", |tag, _| data(tag, 4)),
        ("more of a stream", |tag, offer| [open(tag, offer), data(tag, 401)].concat()),
        ("announcement twice", |tag, offer| open(tag, offer).repeat(2)),
        ("a greeting", |_, _| encode(&[Frame::Welcome])),
        ("unknown segment", |tag, offer| {
            let lend = Frame::Lend { tag, stream: STREAM, segment: 1, offset: 0, ready: 400 };
            [open(tag, offer), encode(&[lend])].concat()
        }),
        ("more data than it had credit for", |_, offer| {
            [open(Tag::default(), offer), data(Tag::default(), 1 << 20).repeat(2)].concat()
        }),
        ("more tasks than any queue holds", |_, offer| {
            (0..70_000)
                .flat_map(|sequence| open(Tag { sequence, ..Tag::default() }, offer))
                .collect()
        }),
    ];

    let (victim, friend) = (worker(0), worker(1));
    let groups = [&victim, &friend].map(|it| it.group(1, &[victim.peer(), friend.peer()]).unwrap());
    let with_mock = victim.group(2, &[victim.peer(), Peer { id: MOCK, ..victim.peer() }]).unwrap();
    for (cause, script) in scripts {
        let unharmed = groups[0].all_reduce(&[1], ReduceOp::Sum).start();
        let (mut mock, answer) = Mock::greet(victim.peer());
        assert_eq!(answer, Frame::Welcome);
        let received = with_mock.recv::<f32>(1, 100).start();
        let (tag, offer) = mock.mirror();
        mock.send(&script(tag, offer));
        if cause == "closed the connection" {
            mock.0.shutdown(Shutdown::Write).unwrap();
        }
        while mock.next().is_some() {}

        let error = received.wait().unwrap_err();
        assert!(matches!(error, CommError::Unreachable { peer: MOCK, .. }), "{error}");
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(*groups[1].all_reduce(&[2], ReduceOp::Sum).wait().unwrap(), [3]);
        assert_eq!(*unharmed.wait().unwrap(), [3]);
        let stats = victim.stats().unwrap();
        assert_eq!((stats.links.len(), stats.unmatched), (1, 0));
    }
}

#[test]
fn strangers_are_dropped_and_do_not_keep_peers_out() {
    let (victim, friend) = (worker(0), worker(1));
    let mut idle: Vec<_> = (0..300).map(|_| Mock::connect(victim.peer())).collect();
    // The deadline would close the oldest too, but not so soon.
    idle[0].0.set_read_timeout(Some(flockstep_security::limits::AUTHENTICATE_WITHIN / 2)).unwrap();
    assert_eq!(idle[0].next(), None);

    let mut babbler = Mock::connect(victim.peer());
    babbler.send(b"GET / HTTP/1.1\r\n\r\n");
    assert_eq!(babbler.next(), None);
    let mut hasty = Mock::connect(victim.peer());
    hasty.send(&encode(&[Frame::Hello { run: RUN, from: MOCK, to: victim.peer().id }]));
    assert_eq!(hasty.next(), None);
    let mut newer = Handshake::dial(&Security::default(), Protocol::new("data", "77"));
    let error = newer.advance(&mut Mock::connect(victim.peer()).0).unwrap_err();
    assert!(error.to_string().contains("version 1 and this program has 77"), "{error}");
    friend.group(0, &[friend.peer(), victim.peer()]).unwrap().connect(PATIENCE).unwrap();
}

#[test]
fn a_dialler_that_is_pushed_out_tries_again_but_not_for_ever() {
    let (dialler, listener) = (worker(0), TcpListener::bind("127.0.0.1:0").unwrap());
    let members = [dialler.peer(), Peer { id: MOCK, address: listener.local_addr().unwrap() }];
    let barrier = dialler.group(0, &members).unwrap().barrier().start();
    listener.incoming().take(5).for_each(drop);
    let error = barrier.wait().unwrap_err();
    assert!(error.to_string().contains("closed the connection"), "{error}");
}

#[test]
fn damaged_frames_decode_alike_however_they_are_split() {
    let tag = Tag { channel: 1, term: 300, sequence: u64::MAX };
    let error = Box::new(CommError::Invalid { on: MOCK, cause: "x".repeat(40) });
    let frames = [
        Frame::Ping(1),
        Frame::Abort { tag, error },
        Frame::Data { tag, stream: STREAM, bytes: 50 },
    ];
    let sound = [encode(&frames), vec![7; 50]].concat().repeat(100);
    let mut random = fastrand::Rng::with_seed(0);
    for _ in 0..200 {
        let mut bytes = [&[random.u8(..)], &sound[..]].concat();
        bytes[random.usize(..sound.len())] = random.u8(..);
        check_decoder(&bytes);
    }
}
