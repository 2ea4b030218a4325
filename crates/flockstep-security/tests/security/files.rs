//! Secrets, certificates and policies, as they are given.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use flockstep_security::{Credentials, Secret, Security, Tls};

use crate::{assert_says, credentials};

#[test]
fn only_a_policy_that_was_chosen_listens_off_loopback() {
    let chosen = [Security::insecure(), Security::with_secret(Secret::generate().unwrap())];
    for address in ["127.0.0.1", "127.0.1.1", "::1", "::ffff:127.0.0.1"] {
        Security::default().check_listen(address.parse().unwrap()).unwrap();
    }
    for address in ["0.0.0.0", "::", "192.0.2.1"].map(|it| it.parse().unwrap()) {
        assert_says(Security::default().check_listen(address).unwrap_err(), "--insecure");
        chosen.iter().for_each(|security| security.check_listen(address).unwrap());
    }
}

#[test]
fn a_secret_is_never_printed() {
    let (_folder, files) = credentials();
    assert_eq!(format!("{:?}", files.load().unwrap()), "Security(Tls(Secret(..), Tls(..)))");
    for bad in ["too short", "two lines of\nenough length", "naïve but long enough"] {
        fs::write(&files.secret, bad).unwrap();
        let error = Secret::from_file(&files.secret).unwrap_err().to_string();
        assert!(error.contains("16 to 1024") && !error.contains(bad), "{error}");
    }
    assert_eq!(Secret::new(" sixteen characters\n").unwrap().expose(), "sixteen characters");
    assert_says(Secret::from_file(Path::new("/dev/zero")).unwrap_err(), "too large");
}

#[test]
fn generated_files_are_private_and_never_overwritten() {
    let (_folder, files) = credentials();
    let folder = files.ca.parent().unwrap();
    for private in [folder, &files.key, &files.secret] {
        assert_eq!(private.metadata().unwrap().permissions().mode() & 0o077, 0, "{private:?}");
    }
    let before = fs::read(&files.secret).unwrap();
    fs::remove_file(&files.ca).unwrap();
    assert_says(Credentials::generate(folder, &[], 1).unwrap_err(), "cert.pem exists");
    assert!(fs::read(&files.secret).unwrap() == before && !files.ca.exists());
    assert_says(Credentials::generate(folder, &["a b".into()], 1).unwrap_err(), "\"a b\"");
    assert_says(Credentials::generate(folder, &[], 0).unwrap_err(), "0 days");
}

#[test]
fn files_that_no_peer_would_accept_are_named_when_they_are_read() {
    let ((_one, ours), (_other, theirs)) = (credentials(), credentials());
    let missing = ours.ca.with_file_name("missing");
    for ([ca, certificate, key], culprit, words) in [
        ([&missing, &ours.certificate, &ours.key], &missing, "cannot read"),
        ([&ours.key, &ours.certificate, &ours.key], &ours.key, "no certificate"),
        ([&ours.ca, &ours.certificate, &ours.secret], &ours.secret, "no unencrypted private key"),
        ([&ours.ca, &ours.certificate, &theirs.key], &theirs.key, "not the key of"),
        ([&ours.ca, &ours.ca, &ours.key], &ours.ca, "a CA's own certificate"),
        ([&theirs.ca, &ours.certificate, &ours.key], &ours.certificate, "has not signed it"),
    ] {
        let error = Tls::from_files(ca, certificate, key).unwrap_err();
        assert_says(&error, words);
        assert_says(&error, culprit.to_str().unwrap());
    }
}

#[test]
fn a_certificate_that_has_expired_or_is_only_for_servers_is_refused() {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair};
    let (_folder, files) = credentials();
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    fs::write(&files.ca, ca.pem()).unwrap();
    fs::write(&files.key, key.serialize_pem()).unwrap();
    let load = |change: fn(&mut CertificateParams)| {
        let mut own = CertificateParams::new(["any.example".to_owned()]).unwrap();
        change(&mut own);
        fs::write(&files.certificate, own.signed_by(&key, &ca).unwrap().pem()).unwrap();
        files.load()
    };
    load(|_| ()).unwrap();
    assert_says(load(|it| it.not_after = rcgen::date_time_ymd(2000, 1, 1)).unwrap_err(), "expired");
    let server = load(|it| it.extended_key_usages.push(rcgen::ExtendedKeyUsagePurpose::ServerAuth));
    assert_says(server.unwrap_err(), "client authentication");
}
