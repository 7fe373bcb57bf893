"""A real Slurm on loopback: one CPU node, and two with mock GPUs. All its files are in one directory."""

import getpass
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

CLIENT_COMMANDS = ("sbatch", "srun", "squeue", "sinfo", "scontrol", "scancel", "sacct", "sacctmgr", "sshare")
SLURM_CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={directory}/state
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
SlurmdSpoolDir={directory}/%n
PlugStackConfig={directory}/plugstack.conf
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
MinJobAge=86400
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=cpu1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=8 RealMemory=32000
NodeName=DEFAULT CPUs=16 RealMemory=64000 Gres=gpu:a100:1,gpu:h100-80gb:1
NodeName=gpu1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
NodeName=gpu2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[3]}
PartitionName=other Nodes=cpu1 Default=YES State=INACTIVE
PartitionName=cpu Nodes=cpu1
PartitionName=gpu Nodes=gpu[1-2] PreemptMode=CANCEL
PartitionName=urgent Nodes=cpu1,gpu[1-2] PriorityTier=2
"""
GRES_CONFIGURATION = """
NodeName=gpu[1-2] Name=gpu Type=a100 File=/dev/null
NodeName=gpu[1-2] Name=gpu Type=h100-80gb File=/dev/zero
"""
NODE_NAMES = ("cpu1", "gpu1", "gpu2")
TIMEOUT_SECONDS = 60


@contextmanager
def start_slurm_cluster(directory):
    """Start the daemons, and yield the environment in which Slurm's commands reach this cluster and no other."""
    client_environment = _write_configuration(directory)
    daemon_environment = os.environ | client_environment | {"SLURM_CONF": f"{directory}/slurm.conf"}

    with ExitStack() as cleanup:

        def start_daemon(name, *command):
            log_file = cleanup.enter_context((directory / f"{name}.log").open("w"))
            daemon = subprocess.Popen(command, env=daemon_environment, stdout=log_file, stderr=log_file)
            cleanup.enter_context(daemon)
            cleanup.callback(daemon.terminate)

        def are_nodes_idle():
            return run_slurm_command(client_environment, "sinfo", "-hp", "cpu,gpu", "-o", "%t").split() == ["idle"]

        munge_options = [f"--socket={directory}/munge.socket"]
        munge_options += [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "munged", "--foreground", "--force", *munge_options)
        _wait_until((directory / "munge.socket").exists, directory)
        start_daemon("slurmctld", "slurmctld", "-D")
        for node_name in NODE_NAMES:
            start_daemon(node_name, "slurmd", "-D", "-N", node_name)
        _wait_until(are_nodes_idle, directory)
        cleanup.callback(run_slurm_command, client_environment, "scancel", "--user", getpass.getuser())
        yield client_environment


def run_slurm_command(environment, *command):
    """Run one of Slurm's commands against the test cluster, and return its standard output."""
    process = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    return process.stdout


def _write_configuration(directory):
    """Write the cluster's configuration and its wrappers of Slurm's commands, and return the clients' environment."""
    with ExitStack() as sockets:
        ports = [sockets.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(4)]
    host = socket.gethostname().split(".")[0]
    configuration = SLURM_CONFIGURATION.format(host=host, user=getpass.getuser(), directory=directory, ports=ports)
    (directory / "slurm.conf").write_text(configuration)
    (directory / "gres.conf").write_text(GRES_CONFIGURATION)
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "munge.key").chmod(0o600)

    # Snakemake's plugin drops SLURM_CONF from the environment, so each command sets it for itself.
    (directory / "bin").mkdir()
    for name in CLIENT_COMMANDS:
        wrapper_path = directory / "bin" / name
        wrapper_path.write_text(f'#!/bin/sh\nSLURM_CONF={directory}/slurm.conf exec {shutil.which(name)} "$@"\n')
        wrapper_path.chmod(0o755)
    # The nodes claim more CPUs than the machine may have, so idle threads must not spin.
    return {"PATH": f"{directory}/bin:{os.environ['PATH']}", "OMP_WAIT_POLICY": "passive"}


def _wait_until(is_ready, log_directory):
    """Poll `is_ready` until it returns True. After the timeout, fail with the daemons' logs."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_ready():
        assert time.monotonic() < deadline, "\n".join(path.read_text() for path in log_directory.glob("*.log"))
        time.sleep(0.3)
