"""Trains one job across three allocations of a one-node Slurm, with deploy/slurm/agents.sbatch.

As root, with Debian's slurm-wlm: ./dev exec python -m deploy.checks.slurm
"""

import os
import socket

from deploy.checks.sandbox import ADDRESS, JOB, run, sandbox
from tests.e2e.service import ROOT, until

CONFIGURATION = """\
ClusterName=check
SlurmctldHost=node1({address})
AuthInfo=socket={folder}/munge.socket
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=node1 NodeAddr={address} CPUs=2 RealMemory=4096
PartitionName=all Nodes=node1 Default=YES
"""


def start_slurm(box):
    folder = box.folder
    socket.sethostname("node1")
    for name in ("state", "spool"):
        (folder / name).mkdir()
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, address=ADDRESS))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    run("mungekey", "--keyfile=munge.key")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    path = folder / "munge.socket"
    box.start("munged", "--foreground", f"--socket={path}", *files, ready=path.exists)
    box.start("slurmctld", "-D", ready=lambda: "UP" in run("scontrol", "ping", status=None).stdout)
    box.start("slurmd", "-D", ready=lambda: run("sinfo", "-h", "-o%T").stdout == "idle\n")
    print(run("sinfo", "--version").stdout, end="")


def start_server(box):
    run(ROOT / "deploy/make-certificate", "tls", ADDRESS)
    ballast = box.client(BALLAST_SERVER=f"{ADDRESS}:7470", BALLAST_CA_FILE="tls/ca.pem")
    token = box.folder / "token"

    def answers():
        ballast.env["BALLAST_TOKEN"] = token.read_text().strip() if token.exists() else "none"
        return ballast("nodes", status=None).returncode == 0

    files = ["--database=db", "--storage=jobs", "--tls-cert=tls/server.pem"]
    files += ["--tls-key=tls/server.key"]
    box.start("ballast-server", *files, f"--listen={ADDRESS}:7470", ready=answers)
    created = ballast("token", "create", "--user=slurm", "--role=agent")
    (box.folder / "agent.token").write_text(created.stdout)
    return ballast


def allocate():
    agent = [f"--server={ADDRESS}:7470", "--token-file=agent.token", "--ca-file=tls/ca.pem"]
    script = ROOT / "deploy/slurm/agents.sbatch"
    return run("sbatch", "--parsable", script, *agent, "--cpu-slots=2").stdout.strip()


def main():
    with sandbox("ballast", "munged", "slurmctld", "slurmd") as box:
        start_slurm(box)
        ballast = start_server(box)
        job = ballast.submit(JOB)
        # The second signals the agents alone, as the warning before a time limit does.
        for number, scancel in enumerate([["scancel"], ["scancel", "--signal=TERM"]], 1):
            allocation = allocate()
            job.attempt(number, step=job.show()["step"] + 20)
            run(*scancel, allocation)
            until(lambda: not run("squeue", "-h").stdout, "the allocation to end", 0.2)
            until(lambda: job.show()["state"] != "RUNNING", "the job to stop")
            stopped = job.show()
            assert (stopped["state"], job.causes()[-1]) == ("QUEUED", "PREEMPTED"), stopped
            assert job.checkpoints()[-1]["step"] == stopped["step"]
            assert [node["state"] for node in ballast.records("nodes")] == ["LEFT"]
            print(f"{' '.join(scancel)}: saved step {stopped['step']}, and queued again.")
        allocate()
        job.wait()
        assert job.causes() == ["PREEMPTED", "PREEMPTED", "COMPLETED"]
        assert (job.show()["restarts"], job.attempts("lost_steps")) == (0, [0, 0, 0])
        job.assert_same_run_as(ballast.train(JOB))
        print("The job lost no step, and ended as an undisturbed one did, to the bit.")


if __name__ == "__main__":
    main()
