//! The messages that open every connection, inside TLS if there is any. No I/O.
//!
//! ```text
//! dialler  -> greeting    "FLOCKSTP", the policy's level, the protocol's name and version, a nonce
//! listener -> greeting    Each end finds for itself what does not fit. With no secret, this is all
//! dialler  -> proof       HMAC-SHA256 of its role, both greetings and the TLS session's binding
//! listener -> proof       Or zeros, if the dialler's was wrong
//! ```
//!
//! Invariants:
//! - A greeting keeps its layout in every version.
//! - A proof holds for one role on one connection, so it can be neither reflected nor replayed.
//! - The listener proves nothing until the dialler has, so a stranger who connects gets nothing
//!   against which to try guesses.
//! - Messages have fixed sizes, and no byte beyond them is asked for.

use crate::secret::{random, same};
use crate::{HandshakeError, Secret, Security};

pub(crate) const MAGIC: &[u8] = b"FLOCKSTP";
const LEVEL_AT: usize = MAGIC.len();
const NAME_AT: usize = LEVEL_AT + 1;
const VERSION_AT: usize = 24;
const NONCE_AT: usize = 64;
pub(crate) const GREETING_BYTES: usize = 96;
const PROOF_BYTES: usize = 32;
/// In place of a level, it says that the listener is another user's.
const NOT_YOURS: u8 = 0xFF;

/// All that a listener says to a dialler of another user.
#[cfg(feature = "grpc")]
pub(crate) fn rebuff() -> Vec<u8> {
    let mut greeting = [MAGIC, &[NOT_YOURS]].concat();
    greeting.resize(GREETING_BYTES, 0);
    greeting
}

/// What a port speaks. Both ends of a connection must have the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Protocol {
    name: &'static str,
    version: &'static str,
}

impl Protocol {
    /// # Panics
    ///
    /// If `name` has more than 15 bytes, or `version` more than 40.
    pub const fn new(name: &'static str, version: &'static str) -> Self {
        assert!(name.len() <= VERSION_AT - NAME_AT && version.len() <= NONCE_AT - VERSION_AT);
        Self { name, version }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Dialler,
    Listener,
}

#[derive(Debug, Clone, Copy)]
enum Level {
    Open,
    Secret,
    Tls,
}

#[derive(Debug)]
pub(crate) struct Exchange {
    role: Role,
    protocol: Protocol,
    secret: Option<Secret>,
    binding: Option<[u8; 32]>,
    greeting: [u8; GREETING_BYTES],
    /// The other end's greeting, and then its proof.
    heard: Vec<u8>,
    /// What is to be sent, even after an error: it tells the other end why.
    pub(crate) output: Vec<u8>,
}

impl Exchange {
    /// `binding` is that of the TLS session, if the connection has one.
    pub(crate) fn new(
        role: Role,
        security: &Security,
        protocol: Protocol,
        binding: Option<[u8; 32]>,
    ) -> Result<Self, HandshakeError> {
        let (mut greeting, secret) = ([0; GREETING_BYTES], security.secret().cloned());
        let mut put =
            |at: usize, bytes: &[u8]| greeting[at..][..bytes.len()].copy_from_slice(bytes);
        put(0, MAGIC);
        put(NAME_AT, protocol.name.as_bytes());
        put(VERSION_AT, protocol.version.as_bytes());
        let level = match (&secret, security.has_tls()) {
            (None, _) => Level::Open,
            (Some(_), false) => Level::Secret,
            (Some(_), true) => Level::Tls,
        };
        put(LEVEL_AT, &[level as u8]);
        put(NONCE_AT, &random()?);
        let output = if role == Role::Dialler { greeting.into() } else { Vec::new() };
        Ok(Self { role, protocol, secret, binding, greeting, heard: Vec::new(), output })
    }

    /// The bytes that are left of the next message. With none, and no error so far, both ends
    /// are proven.
    pub(crate) fn wanted(&self) -> usize {
        let proves = self.heard.len() >= GREETING_BYTES && self.secret.is_some();
        GREETING_BYTES + if proves { PROOF_BYTES } else { 0 } - self.heard.len()
    }

    /// Takes from 1 to [`wanted`](Self::wanted) bytes. An error ends the exchange.
    pub(crate) fn receive(&mut self, bytes: &[u8]) -> Result<(), HandshakeError> {
        self.heard.extend(bytes);
        if self.heard.iter().zip(MAGIC).any(|(heard, magic)| heard != magic) {
            return Err(HandshakeError::Foreign);
        }
        if self.heard.len() == GREETING_BYTES {
            if self.role == Role::Listener {
                self.output.extend(self.greeting);
            }
            self.compare_greetings()?;
            if self.role == Role::Dialler {
                self.output.extend(self.proof(Role::Dialler));
            }
        } else if self.heard.len() == GREETING_BYTES + PROOF_BYTES {
            let other = if self.role == Role::Dialler { Role::Listener } else { Role::Dialler };
            let is_right = same(&self.heard[GREETING_BYTES..], &self.proof(other));
            if self.role == Role::Listener {
                let answer = if is_right { self.proof(self.role) } else { vec![0; PROOF_BYTES] };
                self.output.extend(answer);
            }
            return if is_right { Ok(()) } else { Err(HandshakeError::WrongSecret) };
        }
        Ok(())
    }

    fn compare_greetings(&self) -> Result<(), HandshakeError> {
        if self.heard[LEVEL_AT] == NOT_YOURS {
            return Err(HandshakeError::OtherUser);
        }
        let Protocol { name, version } = self.protocol;
        let differing = |field: std::ops::Range<usize>| {
            let theirs = &self.heard[field.clone()];
            let text = || theirs.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii();
            (*theirs != self.greeting[field]).then(|| text().to_string())
        };
        if let Some(theirs) = differing(NAME_AT..VERSION_AT) {
            return Err(HandshakeError::OtherPort { theirs, ours: name });
        }
        if let Some(theirs) = differing(VERSION_AT..NONCE_AT) {
            return Err(HandshakeError::OtherVersion { theirs, ours: version });
        }
        let levels = [Level::Open, Level::Secret, Level::Tls];
        let level = |greeting: &[u8]| levels.get(usize::from(greeting[LEVEL_AT])).copied();
        match level(&self.greeting).zip(level(&self.heard)).ok_or(HandshakeError::Foreign)? {
            (Level::Open, Level::Open) | (Level::Secret, Level::Secret) => Ok(()),
            // Saying so is not enough.
            (Level::Tls, Level::Tls) if self.binding.is_some() => Ok(()),
            (Level::Tls, _) => Err(HandshakeError::LacksTls),
            (Level::Open, _) => Err(HandshakeError::NeedsSecret),
            (Level::Secret, Level::Open) => Err(HandshakeError::LacksSecret),
            (Level::Secret, Level::Tls) => Err(HandshakeError::NeedsTls),
        }
    }

    /// What the end in `role` must send, which is nothing if there is no secret.
    fn proof(&self, role: Role) -> Vec<u8> {
        let Some(secret) = &self.secret else { return Vec::new() };
        let (own, other) = (&self.greeting[..], &self.heard[..GREETING_BYTES]);
        let (first, second) = if self.role == Role::Dialler { (own, other) } else { (other, own) };
        let binding = self.binding.unwrap_or_default();
        secret.sign(&[b"flockstep-proof", &[role as u8], first, second, &binding]).as_ref().into()
    }
}

#[cfg(test)]
mod tests;
