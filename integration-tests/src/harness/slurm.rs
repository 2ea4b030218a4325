//! A real Slurm on a [`Network`]: the last host has the controller, and the others are its nodes.
//!
//! Its daemons ask nobody who they are, so they listen only where the network's hosts reach them.

use std::fs;
use std::process::Command;

use super::{Cluster, Host, Network, Process, in_due_course};

/// The timers are short, so that a test need not wait minutes for a lost node or a requeued job.
const SETTINGS: &str = "
ClusterName=test
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
SlurmUser=root
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
SlurmdTimeout=15
MessageTimeout=5
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
";

/// Each node has one CPU, and one GPU in name only.
pub struct Slurm<'a> {
    controller: &'a Host,
    settings: String,
    _daemons: Vec<Process>,
}

impl<'a> Slurm<'a> {
    /// Starts it in the `cluster`'s folder, which is every user's home too.
    pub fn start(network: &'a Network, cluster: &mut Cluster) -> Self {
        let (controller, nodes) = network.hosts.split_last().unwrap();
        let folder = cluster.home().join("slurm");
        fs::create_dir(&folder).unwrap();
        let (at, Host { name, ip, .. }) = (folder.display(), controller);
        let mut text = format!(
            "SlurmctldHost={name}({ip})\nStateSaveLocation={at}\nSlurmdSpoolDir={at}/%n\n\
             SlurmctldPidFile={at}/controller.pid\nSlurmdPidFile={at}/%n.pid\n"
        );
        for Host { name, ip, .. } in nodes {
            text += &format!("NodeName={name} NodeAddr={ip} CPUs=1 Gres=gpu:1\n");
        }
        fs::write(folder.join("slurm.conf"), text + SETTINGS).unwrap();
        fs::write(folder.join("gres.conf"), "Name=gpu File=/dev/null\n").unwrap();
        // It would look for the host's control groups, though no plugin here uses them.
        fs::write(folder.join("cgroup.conf"), "CgroupPlugin=cgroup/v1\n").unwrap();
        let settings = format!("{at}/slurm.conf");
        let home = cluster.home().display().to_string();
        cluster.variables.extend([("SLURM_CONF", settings.clone()), ("HOME", home)]);

        let mut daemons = vec![cluster.on(controller).program("slurmctld -D -i")];
        daemons.extend(nodes.iter().map(|node| cluster.on(node).program("slurmd -D")));
        let slurm = Self { controller, settings, _daemons: daemons };
        let idle = format!("{} idle", nodes.len());
        in_due_course("Slurm's nodes", || {
            (slurm.ask("sinfo --noheader --partition usual --format %D_%t").replace('_', " ")
                == idle)
                .then_some(())
        });
        slurm
    }

    /// Runs one of Slurm's commands, and gives what it prints.
    pub fn ask(&self, words: &str) -> String {
        let mut words = words.split(' ');
        let mut command = Command::new(words.next().unwrap());
        command.args(words).env("SLURM_CONF", &self.settings);
        let output = self.controller.enter(|| command.output()).expect("slurm-wlm is installed");
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    /// Submits the shipped script as job 1, with a task on each of so many `nodes`.
    pub fn submit(&self, cluster: &mut Cluster, nodes: usize, options: &str, more: &str) {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/train.sbatch");
        let options = format!("sbatch --nodes={nodes} --ntasks-per-node=1 {options}");
        cluster.on(self.controller).through(options.split(' ')).through([script]);
        cluster.lead("", more).exits(0);
    }

    /// A field of job 1.
    pub fn job(&self, field: &str) -> String {
        let shown = self.ask("scontrol show job 1");
        let value =
            shown.split_whitespace().find_map(|it| it.strip_prefix(field)?.strip_prefix('='));
        value.unwrap_or_default().into()
    }

    /// Waits until job 1 has ended for good, and gives its state, its exit status and its restarts.
    #[track_caller]
    pub fn ending(&self) -> [String; 3] {
        let ends = ["COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY"];
        in_due_course("the job's end", || ends.contains(&&*self.job("JobState")).then_some(()));
        ["JobState", "ExitCode", "Restarts"].map(|field| self.job(field))
    }
}
