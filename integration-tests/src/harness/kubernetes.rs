//! A real API server, controller manager and scheduler, from the folder of `TEST_KUBE_APISERVER`.
//!
//! They run on the last host of a [`Network`], and the others are nodes with one GPU each. This file
//! plays the nodes' kubelets: a pod is the toy, started on its node's host with the pod's arguments.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use flockstep::Credentials;
use serde_json::{Value, json};

use super::{Cluster, Etcd, Host, Network, Process, Signal, in_due_course};

const KUBECONFIG: &str = "
apiVersion: v1
kind: Config
current-context: test
contexts: [{ name: test, context: { cluster: test, user: test } }]
clusters: [{ name: test, cluster: { server: 'https://127.0.0.1:6443', insecure-skip-tls-verify: true } }]
users: [{ name: test, user: { token: test } }]
";
const CONTROLLERS: &str =
    "job,nodelifecycle,taint-eviction-controller,persistentvolume-binder,serviceaccount";

/// A cluster with a volume for the manifest's claim.
pub struct Kubernetes<'a> {
    network: &'a Network,
    programs: PathBuf,
    folder: PathBuf,
    /// What each pod gets after its own arguments.
    more: String,
    /// By name. One that has ended has no process.
    pods: BTreeMap<String, Pod>,
    lost: Vec<usize>,
    servers: (Vec<Process>, Etcd),
}

struct Pod {
    node: usize,
    process: Option<Process>,
    was_signalled: bool,
}

impl<'a> Kubernetes<'a> {
    /// Its pods get `more` arguments. The volumes `/runs/train` and `/credentials` are the
    /// `cluster`'s `run` and `credentials`.
    pub fn start(network: &'a Network, cluster: &mut Cluster, more: &str) -> Self {
        let server = std::env::var_os("TEST_KUBE_APISERVER").expect("TEST_KUBE_APISERVER is set");
        let programs = PathBuf::from(server).with_file_name("");
        let (control, nodes) = network.hosts.split_last().unwrap();
        let folder = cluster.home().join("kubernetes");
        Credentials::generate(&folder, &[], 1).unwrap();
        fs::write(folder.join("tokens"), "test,test,1,system:masters\n").unwrap();
        fs::write(folder.join("config"), KUBECONFIG).unwrap();
        let etcd = control.enter(|| Etcd::start([127, 0, 0, 1].into()));
        let api = format!(
            "--etcd-servers={} --bind-address=127.0.0.1 --advertise-address={} \
             --cert-dir=kubernetes/certificates --token-auth-file=kubernetes/tokens \
             --service-account-key-file=kubernetes/cert.pem \
             --service-account-signing-key-file=kubernetes/key.pem \
             --service-account-issuer=test --service-cluster-ip-range=10.96.0.0/24",
            etcd.url, control.ip
        );
        let mut start = |name, arguments: &str| {
            cluster.on(control).through([programs.join(name)]).program(arguments)
        };
        let servers = (vec![start("kube-apiserver", &api)], etcd);
        let (pods, lost) = Default::default();
        let mut this = Self {
            network,
            programs: programs.clone(),
            folder,
            more: more.into(),
            pods,
            lost,
            servers,
        };
        in_due_course("the API server", || {
            assert_eq!(this.servers.0[0].status(), None, "the API server has ended");
            this.try_kubectl("get --raw /readyz", "").ok()
        });

        let client = "--kubeconfig=kubernetes/config --leader-elect=false --secure-port=0";
        // No kubelet sends heartbeats, so a node is lost only when `lose` says so.
        let manager = format!(
            "{client} --controllers={CONTROLLERS} --node-monitor-grace-period=1h --node-monitor-period=1s"
        );
        this.servers.0.push(start("kube-controller-manager", &manager));
        this.servers.0.push(start("kube-scheduler", client));
        let mut items = Vec::from_iter(nodes.iter().map(node));
        items.push(json!({
            "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": "shared" },
            "spec": {
                "accessModes": ["ReadWriteMany"], "capacity": { "storage": "1Ti" },
                "hostPath": { "path": "/shared" },
            },
        }));
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
        this.kubectl("create -f -", &list.to_string());
        this
    }

    /// Runs `kubectl` with `input`, and gives what it prints.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str, input: &str) -> String {
        self.try_kubectl(arguments, input).unwrap_or_else(|error| panic!("{arguments}: {error}"))
    }

    fn try_kubectl(&self, arguments: &str, input: &str) -> Result<String, String> {
        let mut command = Command::new(self.programs.join("kubectl"));
        command.args(arguments.split(' ')).env_clear().env("HOME", &self.folder);
        command.env("KUBECONFIG", self.folder.join("config"));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.network.hosts.last().unwrap().enter(|| command.spawn()).unwrap();
        drop(child.stdin.take().unwrap().write_all(input.as_bytes()));
        let output = child.wait_with_output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    /// Has the kubelets work until `is_done`.
    #[track_caller]
    pub fn until(
        &mut self,
        cluster: &mut Cluster,
        what: &str,
        is_done: impl Fn(&Self, &mut Cluster) -> bool,
    ) {
        in_due_course(what, || {
            let listed: Value = self.kubectl("get pods -o json", "").parse().unwrap();
            listed["items"].as_array().unwrap().iter().for_each(|pod| self.tend(cluster, pod));
            is_done(self, cluster).then_some(())
        });
    }

    /// The name and the node of each pod whose process was last seen running.
    pub fn running(&self) -> impl Iterator<Item = (&str, usize)> {
        let running = self.pods.iter().filter(|(_, pod)| pod.process.is_some());
        running.map(|(name, pod)| (name.as_str(), pod.node))
    }

    /// Cuts a node's power, and marks it as the controller does once its heartbeats have stopped.
    pub fn lose(&mut self, node: usize) {
        self.network.lose(node);
        self.lost.push(node);
        self.pods.retain(|_, pod| pod.node != node);
        let status = json!({ "conditions": [{ "type": "Ready", "status": "Unknown" }] });
        self.set_status(&format!("node/{}", self.network.hosts[node].name), &status);
    }

    fn set_status(&self, object: &str, status: &Value) {
        let patch = format!("patch {object} --subresource=status --patch-file=/dev/stdin");
        // The object may be gone.
        drop(self.try_kubectl(&patch, &json!({ "status": status }).to_string()));
    }

    /// Does for one pod what its kubelet would.
    fn tend(&mut self, cluster: &mut Cluster, listed: &Value) {
        let name = listed["metadata"]["name"].as_str().unwrap();
        let node =
            self.network.hosts.iter().position(|host| listed["spec"]["nodeName"] == host.name);
        let Some(node) = node.filter(|node| !self.lost.contains(node)) else { return };
        let (object, is_deleted) =
            (format!("pod/{name}"), !listed["metadata"]["deletionTimestamp"].is_null());
        let Some(pod) = self.pods.get_mut(name) else {
            let process = Some(self.run(cluster, listed, node));
            self.pods.insert(name.into(), Pod { node, process, was_signalled: false });
            return self.set_status(&object, &json!({ "phase": "Running" }));
        };
        let Some(process) = &mut pod.process else {
            if is_deleted {
                drop(self.try_kubectl(&format!("delete {object} --force --wait=false"), ""));
            }
            return;
        };
        if let Some(status) = process.status() {
            pod.process = None;
            let phase = if status == 0 { "Succeeded" } else { "Failed" };
            self.set_status(&object, &json!({ "phase": phase }));
        } else if is_deleted && !std::mem::replace(&mut pod.was_signalled, true) {
            process.signal(Signal::TERM);
        }
    }

    fn run(&self, cluster: &mut Cluster, pod: &Value, node: usize) -> Process {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let (spec, host) = (&pod["spec"], &self.network.hosts[node]);
        let hostname = text(&spec["hostname"]);
        for other in &self.network.hosts {
            other.add_name(&format!("{hostname}.{}", text(&spec["subdomain"])), host.ip);
        }
        let index = &pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"];
        let variables =
            [format!("JOB_COMPLETION_INDEX={}", text(index)), format!("HOSTNAME={hostname}")];
        let arguments = spec["containers"][0]["args"].as_array().unwrap().iter().map(text);
        let arguments = Vec::from_iter(arguments.filter(|it| !it.starts_with("--python=")));
        let arguments =
            arguments.join(" ").replace("=/runs/train", "=run").replace("=/cred", "=cred");
        cluster.on(host).through(["env"]).through(variables).lead(&arguments, &self.more)
    }
}

fn node(host: &Host) -> Value {
    let has = json!({ "cpu": "8", "memory": "32Gi", "pods": "8", "nvidia.com/gpu": "1" });
    json!({
        "apiVersion": "v1", "kind": "Node",
        "metadata": { "name": host.name, "labels": { "kubernetes.io/hostname": host.name } },
        "status": {
            "capacity": has, "allocatable": has,
            "conditions": [{ "type": "Ready", "status": "True" }],
        },
    })
}
