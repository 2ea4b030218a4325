use super::*;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn host(interfaces: &[(&str, &str)], gateway: Option<&str>) -> Host {
    let all = [("lo", "127.0.0.1")].iter().chain(interfaces);
    let interfaces = all.map(|&(name, address)| (name.into(), ip(address))).collect();
    Host { interfaces, gateway: gateway.map(Into::into) }
}

const TWO: &[(&str, &str)] = &[("docker0", "172.17.0.1"), ("eth0", "10.0.0.5")];

#[test]
fn n1_a_name_that_resolves_to_loopback_is_passed_over_for_a_reachable_address() {
    let named = [ip("127.0.1.1")];
    assert_eq!(host(TWO, Some("eth0")).pick(&named).unwrap(), ip("10.0.0.5"));
    let one = host(&[("ib0", "10.1.0.5"), ("ib0", "fd00::5")], None);
    assert_eq!(one.pick(&named).unwrap(), ip("10.1.0.5"));
    assert_eq!(host(&[], None).pick(&named).unwrap(), ip("127.0.0.1"));
    let error = host(TWO, None).pick(&named).unwrap_err().to_string();
    assert!(error.contains("10.0.0.5 on eth0") && error.contains("--advertise"), "{error}");
}

#[test]
fn a_name_of_this_host_beats_the_default_route_and_anothers_does_not() {
    let host = host(TWO, Some("eth0"));
    assert_eq!(host.pick(&[ip("10.9.9.9"), ip("172.17.0.1")]).unwrap(), ip("172.17.0.1"));
    assert_eq!(host.pick(&[ip("10.9.9.9")]).unwrap(), ip("10.0.0.5"));
}

#[test]
fn n1_a_setting_that_names_such_a_host_is_an_early_error() {
    let bound = "127.0.1.1:7000".parse().unwrap();
    let error = scheduler_address("node0:7000", bound, None).unwrap_err().to_string();
    assert!(error.starts_with("--listen node0:7000: that name means 127.0.1.1"), "{error}");
    for meant in ["127.0.1.1:7000", "localhost:7000"] {
        assert_eq!(scheduler_address(meant, bound, None).unwrap(), bound);
    }
    let host = host(TWO, None);
    let error = host.find("node0", |_| vec![ip("127.0.1.1")]).unwrap_err();
    assert!(error.contains("127.0.1.1") && error.contains("eth0 (10.0.0.5)"), "{error}");
    assert_eq!(host.find("eth0", |_| unreachable!()), Ok(ip("10.0.0.5")));
    assert_eq!(host.find("node0", |_| vec![ip("127.0.1.1"), ip("10.0.0.5")]), Ok(ip("10.0.0.5")));
}

#[test]
fn n1_a_worker_gives_no_loopback_address_to_a_run_of_many_hosts() {
    let towards = |scheduler: &str, route, advertise: Option<&str>| {
        let advertise = advertise.map(|given| Advertised::parse(given).unwrap());
        Network::towards(
            scheduler.parse().unwrap(),
            ip(route),
            None,
            advertise,
            Security::default(),
        )
        .map(|network| (network.listen.ip(), network.advertise.unwrap().ip))
    };
    let error = towards("192.0.2.1:7000", "127.0.0.1", None).unwrap_err().to_string();
    assert!(error.contains("127.0.0.1") && error.contains("--advertise"), "{error}");
    let behind_a_router = towards("192.0.2.1:7000", "127.0.0.1", Some("192.0.2.7")).unwrap();
    assert_eq!(behind_a_router, (ip("0.0.0.0"), ip("192.0.2.7")));
    assert_eq!(towards("127.0.0.2:7000", "127.0.0.1", None).unwrap().0, ip("127.0.0.1"));
}

#[test]
fn advertise_takes_a_port_and_refuses_what_no_one_can_dial() {
    for (given, address, port) in [
        ("10.0.0.5", "10.0.0.5", None),
        ("10.0.0.5:70", "10.0.0.5", Some(70)),
        ("fd00::5", "fd00::5", None),
        ("[fd00::5]:70", "fd00::5", Some(70)),
        ("lo:70", "127.0.0.1", Some(70)),
    ] {
        assert_eq!(Advertised::parse(given).unwrap(), Advertised { ip: ip(address), port });
    }
    for given in ["0.0.0.0", "::", "10.0.0.5:0", "10.0.0.5:http"] {
        assert!(Advertised::parse(given).unwrap_err().to_string().contains(given));
    }
}

#[test]
fn the_cheapest_default_route_counts() {
    let routes = "Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask\tMTU\n\
                  tun0\t00000000\t0100080A\t0003\t0\t0\t0\t00000080\t0\n\
                  wlan0\t00000000\t0100A8C0\t0003\t0\t0\t600\t00000000\t0\n\
                  eth0\t00000000\t0100000A\t0003\t0\t0\t100\t00000000\t0\n";
    assert_eq!(host::default_interface(routes).as_deref(), Some("eth0"));
    assert_eq!(host::default_interface(""), None);
}
