//! Which form of the exchange a run's workers should have, and why.

use flockstep_core::Config;
use flockstep_core::config::{Compression, Exchange, Transport};
use flockstep_core::message::group::{Libraries, Library};

use crate::training::replica::Member;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Form {
    Alone,
    Host,
    Group(Library),
}

impl std::fmt::Display for Form {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Alone => f.write_str("alone"),
            Self::Host => f.write_str("host"),
            Self::Group(library) => library.fmt(f),
        }
    }
}

pub(super) fn choose(config: &Config, members: &[&Member]) -> (Form, String) {
    let asked = format!("--exchange {}", config.exchange);
    let library = match config.exchange {
        Exchange::Host => return (Form::Host, asked),
        _ if members.len() == 1 => return (Form::Alone, "the run has one worker".into()),
        Exchange::Auto | Exchange::Nccl => Library::Nccl,
        Exchange::Gloo => Library::Gloo,
    };
    let group = Form::Group(library);
    let shares_gpu = Libraries::share_a_gpu(members.iter().map(|member| &member.libraries));
    match (obstacle(config, library, members), config.exchange) {
        (Some(obstacle), _) => (Form::Host, obstacle),
        (None, Exchange::Auto) if shares_gpu => (Form::Host, "workers share a GPU".into()),
        (None, Exchange::Auto) => (group, "each worker has a GPU of its own".into()),
        (None, _) => (group, asked),
    }
}

fn obstacle(config: &Config, library: Library, members: &[&Member]) -> Option<String> {
    let lack = members.iter().find_map(|member| member.libraries.get(library).as_ref().err());
    let has_several_hosts =
        members.windows(2).any(|pair| pair[0].peer.address.ip() != pair[1].peer.address.ip());
    let needs_tls = members.iter().any(|member| member.has_tls) && !config.exchange_without_tls;
    Some(if let Some(lack) = lack {
        lack.clone()
    } else if config.compression == Compression::Int8 {
        "only the host has --compression int8".into()
    } else if config.transport != Transport::Auto && config.exchange == Exchange::Auto {
        format!("--transport {}", config.transport)
    } else if has_several_hosts && needs_tls {
        format!(
            "{library} has no TLS; --exchange-without-tls lets it go between hosts in the clear"
        )
    } else {
        return None;
    })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use flockstep_core::message::comm::Peer;
    use flockstep_core::message::control::Registration;
    use flockstep_core::workload::{Dataset, Layout, Spec};
    use flockstep_core::{Revision, RunId, SessionId, WorkerId};

    use super::*;
    use crate::io::Start;
    use crate::training::replica::{Cluster, Replica};

    /// Each worker is a digit for its host, and a letter for its GPU or `-` for a CPU.
    fn form(config: &Config, workers: &str, has_tls: bool) -> String {
        let mut cluster = Cluster::new(config, &Start::new(RunId(1), 1), Duration::ZERO);
        let outline = Spec::new(Layout::new([], []), Dataset::new(1, "")).outline();
        for (id, worker) in (0..).zip(workers.split(' ')) {
            let (host, gpu) = worker.split_at(1);
            let address = format!("10.0.0.{host}:1").parse().unwrap();
            let (peer, revision) = (Peer { id: WorkerId(id), address }, Revision::default());
            let mut new = Registration::new(RunId(1), peer, id, outline.clone(), revision);
            new.has_tls = has_tls;
            let (mut replica, gpu) = (Replica::new(&new), (gpu != "-").then(|| gpu.to_owned()));
            let nccl = gpu.clone().ok_or("no GPU".into());
            replica.libraries = Libraries { nccl, gloo: Ok(String::new()), gpu };
            cluster.admit(SessionId(id.into()), &new, replica);
        }
        choose(config, &Vec::from_iter(cluster.members.iter())).0.to_string()
    }

    #[test]
    fn nccl_is_chosen_for_gpus_of_their_own_and_never_takes_tls_away_unasked() {
        for (exchange, workers, has_tls, allowed, expected) in [
            ("auto", "1a", true, false, "alone"),
            ("host", "1a", true, false, "host"),
            ("auto", "1a 1b", true, false, "nccl"),
            ("auto", "1a 1b 1a", false, false, "host"),
            ("nccl", "1a 1b 1a", false, false, "nccl"),
            ("auto", "1a 1-", false, false, "host"),
            ("nccl", "1- 1-", false, false, "host"),
            ("gloo", "1- 1-", true, false, "gloo"),
            ("auto", "1a 2b", false, false, "nccl"),
            ("auto", "1a 2b 1c", true, false, "host"),
            ("nccl", "1a 2b", true, false, "host"),
            ("gloo", "1- 2-", true, false, "host"),
            ("auto", "1a 2b", true, true, "nccl"),
        ] {
            let mut config = Config::default();
            (config.exchange, config.exchange_without_tls) = (exchange.parse().unwrap(), allowed);
            assert_eq!(form(&config, workers, has_tls), expected, "{exchange} {workers} {has_tls}");
        }
    }
}
