//! Secrets, TLS, other users, and where an endpoint may listen.

use std::io::Read;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use flockstep_comm::security::{Credentials, Secret};
use flockstep_comm::{Communicator, Endpoint, Peer, ReduceOp, Security, Transport, WorkerId};
use rustix::process::{Uid, geteuid};

use crate::harness::{
    PATIENCE, RUN, TRANSPORTS, bits, cluster, cluster_with, config, each, groups, noise, peers, tls,
};

fn secret() -> Security {
    Security::with_secret(Secret::generate().unwrap())
}

#[test]
fn a_peer_without_the_secret_or_the_certificate_is_refused_and_told_why() {
    let (folder, ours) = (tempfile::tempdir().unwrap(), tls());
    let mut foreign = Credentials::generate(folder.path(), &[], 1).unwrap();
    foreign.secret = folder.path().join("ours");
    std::fs::write(&foreign.secret, ours.secret().unwrap().expose()).unwrap();
    let (tcp, shm) = (Transport::Tcp, Transport::SharedMemory);
    for (transport, required, given, cause) in [
        (tcp, secret(), Security::default(), "requires the run's secret"),
        (tcp, secret(), secret(), "another secret"),
        (shm, ours.clone(), Security::default(), "requires the run's secret"),
        (shm, ours.clone(), secret(), "another secret"),
        (tcp, ours.clone(), ours.without_tls(), "requires TLS"),
        (tcp, ours.clone(), foreign.load().unwrap(), "certificate is refused"),
    ] {
        let workers = cluster_with(3, transport, |rank, config| {
            config.security = if rank == 2 { given.clone() } else { required.clone() };
        });
        let pair = groups(&workers[..2], 0);
        let unharmed = pair[0].all_reduce(&[1], ReduceOp::Sum).start();
        let outsider = workers[2].group(1, &peers(&workers[1..])).unwrap();
        let error = outsider.barrier().wait().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(*pair[1].all_reduce(&[2], ReduceOp::Sum).wait().unwrap(), [3]);
        assert_eq!(*unharmed.wait().unwrap(), [3]);
        assert_eq!(workers[1].stats().unwrap().links.len(), 1);
    }
}

/// Passes one connection on to `to`, and returns what the dialler sent.
fn relay(listener: &TcpListener, to: std::net::SocketAddr) -> Vec<u8> {
    let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(to).unwrap());
    let (mut overheard, mut space) = (Vec::new(), vec![0; 64 << 10]);
    std::thread::scope(|scope| {
        scope.spawn(|| (std::io::copy(&mut &far, &mut &near), near.shutdown(Shutdown::Write)));
        while let Ok(read @ 1..) = (&near).read(&mut space) {
            overheard.extend(&space[..read]);
            let _ = std::io::Write::write_all(&mut &far, &space[..read]);
        }
        let _ = far.shutdown(Shutdown::Write);
    });
    overheard
}

#[test]
fn tensors_cross_an_advertised_port_intact_and_only_tls_hides_them() {
    let values = noise(&mut fastrand::Rng::with_seed(0), 300_000);
    for security in [secret(), tls()] {
        let front = TcpListener::bind("127.0.0.1:0").unwrap();
        let behind = (Ipv4Addr::new(127, 0, 7, 7), front.local_addr().unwrap().port()).into();
        let workers = cluster_with(2, Transport::Tcp, |rank, config| {
            config.security = security.clone();
            if rank == 1 {
                (config.listen, config.advertise) = (behind, Some(Ipv4Addr::LOCALHOST.into()));
            }
        });
        assert_eq!(workers[1].peer().address, front.local_addr().unwrap());
        let overheard = std::thread::spawn(move || relay(&front, behind));
        let pair = groups(&workers, 0);
        pair[0].connect(PATIENCE).unwrap();
        let sent = pair[0].send(1, &values).start();
        assert!(bits(&pair[1].recv::<f32>(0, values.len()).wait().unwrap()) == bits(&values));
        sent.wait().unwrap();
        drop((pair, workers));

        let overheard = overheard.join().unwrap();
        let has = |bytes: &[u8]| overheard.windows(bytes.len()).any(|window| window == bytes);
        assert_eq!(has(bytemuck::cast_slice(&values[..8])), !security.has_tls());
        assert!(!has(security.secret().unwrap().expose().as_bytes()));
    }
}

#[test]
fn listening_off_loopback_needs_a_secret_and_an_address_that_peers_can_dial() {
    let mut settings = config(0, Transport::Tcp);
    settings.listen.set_ip(Ipv4Addr::UNSPECIFIED.into());
    let error = Endpoint::bind(settings.clone()).unwrap_err();
    assert!(error.to_string().contains("secret"), "{error}");
    settings.security = secret();
    let error = Endpoint::bind(settings.clone()).unwrap_err();
    assert!(error.to_string().contains("`advertise`"), "{error}");

    settings.listen.set_ip(Ipv4Addr::LOCALHOST.into());
    (settings.advertise, settings.advertise_port) = (Some([127, 0, 0, 9].into()), Some(9));
    assert_eq!(Endpoint::bind(settings).unwrap().peer().address.to_string(), "127.0.0.9:9");
}

#[test]
fn a_connection_that_proves_nothing_is_closed_in_time() {
    for transport in TRANSPORTS {
        let worker =
            cluster_with(1, transport, |_, it| it.link_timeout = Duration::from_millis(50));
        let mut idle = TcpStream::connect(worker[0].peer().address).unwrap();
        idle.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(idle.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
#[ignore = "needs root"]
fn memory_is_shared_with_no_other_user_in_either_direction() {
    assert!(geteuid().is_root(), "only root can act as another user");
    let name = |peer: Peer| {
        let name = format!("flockstep/{RUN}/{}/{}", peer.id.0, peer.address.port());
        SocketAddr::from_abstract_name(name).unwrap()
    };
    let worker: Communicator = cluster(1, Transport::SharedMemory).remove(0);
    let (own, other) = (worker.peer(), Peer { id: WorkerId(1), ..worker.peer() });
    // On Linux a user id belongs to a thread.
    let sockets = each(&[()], |()| {
        let nobody = Uid::from_raw(65_534);
        rustix::thread::set_thread_res_uid(nobody, nobody, Uid::ROOT).unwrap();
        (UnixStream::connect_addr(&name(own)), UnixListener::bind_addr(&name(other)).unwrap())
    });
    let mut dialled = sockets[0].0.as_ref().unwrap();
    // Well short of the time that a stranger has.
    dialled.set_read_timeout(Some(Duration::from_secs(8))).unwrap();
    assert_eq!(dialled.read(&mut [0]).unwrap(), 0);
    let error = worker.group(0, &[own, other]).unwrap().barrier().wait().unwrap_err();
    assert!(error.to_string().contains("another user"), "{error}");
}
