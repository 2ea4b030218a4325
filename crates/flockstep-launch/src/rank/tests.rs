use super::*;

const STEP: &str = "SLURM_JOB_ID=41 SLURM_STEP_ID=0 SLURM_PROCID=5 SLURM_LOCALID=1 \
    SLURM_STEP_NUM_TASKS=8 SLURM_STEP_TASKS_PER_NODE=4(x2) SLURM_STEP_NODELIST=gpu[08-09] \
    SLURM_JOB_NODELIST=gpu[07-09]";
const TORCH: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head";
const MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=0 \
    OMPI_COMM_WORLD_LOCAL_SIZE=2";
const PMI: &str = "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=3";

/// Of two values for one name, the later counts.
fn detect(parts: &[&str]) -> Result<Rank, RankError> {
    let all = parts.join(" ");
    let pairs = || all.split_whitespace().rev().filter_map(|pair| pair.split_once('='));
    Rank::detect(|name| pairs().find(|(key, _)| *key == name).map(|(_, v)| v.into()), "runs/a")
}

#[test]
fn each_launcher_gives_a_rank_a_local_rank_a_size_and_a_host() {
    let at = |host: &str| Meeting::Host(host.into());
    let one_node = "SLURM_STEP_TASKS_PER_NODE=8 SLURM_STEP_NODELIST=gpu08";
    let pod = "JOB_COMPLETION_INDEX=12 HOSTNAME=my-job-12";
    let cases: [(&[&str], _); 17] = [
        (&[STEP], ("srun", 5, 1, Some(8), at("gpu08"))),
        (&[STEP, one_node], ("srun", 5, 1, Some(8), Meeting::Loopback)),
        (&[STEP, "PMI_RANK=5 PMI_SIZE=8"], ("srun", 5, 1, Some(8), at("gpu08"))),
        (&[STEP, "MASTER_ADDR=gpu08-ib RANK="], ("srun", 5, 1, Some(8), at("gpu08-ib"))),
        (&[TORCH], ("torchrun", 3, 1, Some(4), at("head"))),
        (&[TORCH, "LOCAL_WORLD_SIZE=4"], ("torchrun", 3, 1, Some(4), Meeting::Loopback)),
        (&[STEP, TORCH], ("torchrun", 3, 1, Some(4), at("head"))),
        (&[pod, TORCH], ("torchrun", 3, 1, Some(4), at("head"))),
        (&["RANK=1 WORLD_SIZE=2 MASTER_ADDR=::1"], ("torchrun", 1, 0, Some(2), at("::1"))),
        (&["RANK=0 WORLD_SIZE=1"], ("torchrun", 0, 0, Some(1), Meeting::Loopback)),
        (&[MPI], ("mpirun", 2, 0, Some(4), Meeting::Unknown)),
        (&[MPI, "OMPI_COMM_WORLD_LOCAL_SIZE=4"], ("mpirun", 2, 0, Some(4), Meeting::Loopback)),
        (&[STEP, MPI], ("mpirun", 2, 0, Some(4), at("gpu07"))),
        (&[PMI], ("mpiexec", 3, 0, Some(6), Meeting::Unknown)),
        (&[STEP, PMI], ("mpiexec", 3, 0, Some(6), at("gpu07"))),
        (&[pod], ("Kubernetes", 12, 0, None, at("my-job-0.my-job"))),
        (&[pod, "HOSTNAME=node3"], ("Kubernetes", 12, 0, None, Meeting::Unknown)),
    ];
    for (variables, expected) in cases {
        let Rank { launcher, index, local, size, meeting, .. } = detect(variables).unwrap();
        assert_eq!((launcher, index, local, size, meeting), expected, "{variables:?}");
    }
}

#[test]
fn the_ranks_of_a_job_share_a_port_that_other_jobs_and_torchrun_do_not_have() {
    let meet = |parts: &[&str]| detect(parts).map(|rank| (rank.port, rank.job)).unwrap();
    assert_eq!(meet(&[STEP]), meet(&[STEP, "SLURM_PROCID=0 SLURM_LOCALID=0"]));
    for other in ["SLURM_JOB_ID=42", "SLURM_STEP_ID=1"] {
        let (one, other) = (meet(&[STEP]), meet(&[STEP, other]));
        assert!(one.0 != other.0 && one.1 != other.1, "{one:?}");
    }
    let (port, _) = meet(&[STEP]);
    assert!(PORTS.contains(&port));
    assert_ne!(meet(&[STEP, &format!("MASTER_PORT={port}")]).0, port);
}

#[test]
fn variables_that_cannot_be_right_are_named() {
    let cases: [(&[&str], _); 8] = [
        (&[], "`launch` finds no variables"),
        (&["SLURM_JOB_ID=41 SLURM_PROCID=0 SLURM_NTASKS=8"], "put `srun` in front"),
        (&[TORCH, "RANK=4"], "RANK=4: expected less than WORLD_SIZE, which is 4"),
        (&[TORCH, "LOCAL_RANK=-1"], "LOCAL_RANK=-1: expected a whole number"),
        (&[TORCH, "MASTER_PORT=70000"], "MASTER_PORT=70000"),
        (&["PMI_RANK=0"], "mpiexec has set PMI_RANK, but not PMI_SIZE"),
        (&[STEP, "SLURM_STEP_NODELIST=gpu[08"], "SLURM_STEP_NODELIST=gpu[08: expected hosts"),
        (&["JOB_COMPLETION_INDEX=x"], "JOB_COMPLETION_INDEX=x"),
    ];
    for (variables, words) in cases {
        let error = detect(variables).unwrap_err().to_string();
        assert!(error.contains(words), "{variables:?}: {error}");
    }
}

#[test]
fn the_first_host_of_a_compressed_list_keeps_its_zeros_and_its_suffix() {
    for (list, host) in [
        ("node7", "node7"),
        ("a-1,b-2", "a-1"),
        ("gpu[007-009,012]", "gpu007"),
        ("gpu[3,5-6],cpu[1-2]", "gpu3"),
        ("login,gpu[1-2]", "login"),
        ("rack[1-2]-n[04-08].ib,x", "rack1-n04.ib"),
        ("10.0.0.[4-7]", "10.0.0.4"),
    ] {
        assert_eq!(hostlist::first(list).as_deref(), Some(host));
    }
    for list in ["", ",a", "a[", "a[]", "a[-3]", "a[x]", "a]", "a[1]]"] {
        assert_eq!(hostlist::first(list), None, "{list}");
    }
}
