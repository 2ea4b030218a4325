//! Proofs that are used where they do not belong.

use super::{Exchange, LEVEL_AT, Level, Protocol, Role};
use crate::{Credentials, HandshakeError, Secret, Security};

const PROTOCOL: Protocol = Protocol::new("test", "1");

fn secret() -> Security {
    Security::with_secret(Secret::new("sixteen characters").unwrap())
}

fn tls() -> Security {
    Credentials::generate(tempfile::tempdir().unwrap().path(), &[], 1).unwrap().load().unwrap()
}

fn end(role: Role, security: &Security, binding: Option<[u8; 32]>) -> Exchange {
    Exchange::new(role, security, PROTOCOL, binding).unwrap()
}

/// Hands `to` what `from` has to send, a byte at a time, and returns that.
fn pass(from: &mut Exchange, to: &mut Exchange) -> Result<Vec<u8>, HandshakeError> {
    let bytes = std::mem::take(&mut from.output);
    bytes.chunks(1).try_for_each(|byte| to.receive(byte)).map(|()| bytes)
}

fn is_wrong<T>(outcome: Result<T, HandshakeError>) -> bool {
    matches!(outcome, Err(HandshakeError::WrongSecret))
}

#[test]
fn a_recorded_exchange_convinces_neither_end() {
    let fresh = || (end(Role::Dialler, &secret(), None), end(Role::Listener, &secret(), None));
    let (mut dialler, mut listener) = fresh();
    let mut round = || [pass(&mut dialler, &mut listener), pass(&mut listener, &mut dialler)];
    let [greetings, proofs] = [round(), round()].map(|both| both.map(Result::unwrap));
    assert_eq!((dialler.wanted(), listener.wanted()), (0, 0));

    let (mut dialler, mut listener) = fresh();
    listener.receive(&greetings[0]).unwrap();
    assert!(is_wrong(listener.receive(&proofs[0])));
    assert!(listener.output.ends_with(&[0; 32]), "a stranger was given a proof");
    dialler.receive(&greetings[1]).unwrap();
    assert!(is_wrong(dialler.receive(&proofs[1])));
}

#[test]
fn an_echo_does_not_convince_a_dialler() {
    let mut dialler = end(Role::Dialler, &secret(), None);
    let mut echo = || {
        let bytes = std::mem::take(&mut dialler.output);
        dialler.receive(&bytes)
    };
    echo().unwrap();
    assert!(is_wrong(echo()));
}

#[test]
fn a_proof_cannot_be_carried_from_one_tls_session_to_another() {
    let security = tls();
    let mut dialler = end(Role::Dialler, &security, Some([1; 32]));
    let mut listener = end(Role::Listener, &security, Some([2; 32]));
    pass(&mut dialler, &mut listener).unwrap();
    pass(&mut listener, &mut dialler).unwrap();
    assert!(is_wrong(pass(&mut dialler, &mut listener)));
}

#[test]
fn a_dialler_that_only_claims_tls_is_refused() {
    let security = tls();
    let mut dialler = end(Role::Dialler, &security, None);
    assert_eq!(dialler.output[LEVEL_AT], Level::Tls as u8);
    let outcome = pass(&mut dialler, &mut end(Role::Listener, &security, None));
    assert!(matches!(outcome, Err(HandshakeError::LacksTls)));
}
