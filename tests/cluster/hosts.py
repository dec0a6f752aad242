"""Two hosts on one machine: each has its own network, name, /etc/hosts and processes, which all end with it."""

import psutil
from support import BIN, finish, run, start, wait_until, write

ADDRESSES = {"n1": ("10.77.0.1", "fd77::1"), "n2": ("10.77.0.2", "fd77::2")}


class Host:
    def __init__(self, name, folder):
        self.name, self.folder, self.variables = name, folder, {}
        # As on Debian, a host knows its own name as loopback.
        lines = [f"{'127.0.1.1' if each == name else four} {each}" for each, (four, _) in ADDRESSES.items()]
        # torch warns of an address that has no name.
        lines += [f"{one} {each}-back" for each, (four, six) in ADDRESSES.items() for one in (f"::ffff:{four}", six)]
        lines += ["::ffff:127.0.0.1 loopback-back"]
        hosts = write(folder / f"hosts-{name}", "\n".join(["127.0.0.1 localhost", *lines, "10.77.0.1 alias", ""]))
        ready = folder / f"ready-{name}"
        setup = f"hostname {name} && mount --bind {hosts} /etc/hosts && ip link set lo up && touch {ready}"
        namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._keeper = start("unshare", *namespaces, "sh", "-c", f"{setup} && while :; do sleep 999; done")
        wait_until(lambda: ready.exists() or self._keeper.poll() is not None)
        assert ready.exists(), f"The cluster tests need root and iproute2: {self._keeper.stderr.read()}"
        [self.first] = psutil.Process(self._keeper.pid).children()

    def start(self, *words, cwd=None, env=None, **keywords):
        enter = ["nsenter", "--target", self.first.pid, "--net", "--uts", "--mount", "--pid"]
        path = {"PATH": f"{BIN}:/usr/bin:/usr/sbin:/bin:/sbin"}
        words = ["env", "--chdir", cwd or self.folder, *words]
        return start(*enter, *words, env={**path, **self.variables, **(env or {})}, **keywords)

    def run(self, *words, code=0, **keywords):
        return finish(self.start(*words, **keywords), code)

    def stop(self):
        self.first.kill()
        self._keeper.communicate()


def connect(one, other):
    ends = [word for host in (one, other) for word in ("name", "eth0", "netns", host.first.pid, "type", "veth", "peer")]
    run("ip", "link", "add", *ends[:-3])
    for host in (one, other):
        four, six = ADDRESSES[host.name]
        host.run(
            "sh", "-c", f"ip addr add {four}/24 dev eth0 && ip addr add {six}/64 dev eth0 nodad && ip link set eth0 up"
        )


SLURM = """
    ClusterName=test
    SlurmctldHost=n1(10.77.0.1)
    SlurmUser=root
    AuthType=auth/munge
    AuthInfo=socket={folder}/munge.sock
    StateSaveLocation={folder}
    SlurmdSpoolDir={folder}/spool-%n
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd-%n.pid
    SlurmctldLogFile={folder}/slurmctld.log
    SlurmdLogFile={folder}/slurmd-%n.log
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    MailProg=/bin/true
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU
    SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
    SlurmdParameters=config_overrides
    ReturnToService=2
    NodeName=n[1-2] NodeAddr=10.77.0.[1-2] CPUs=8
    PartitionName=main Nodes=ALL Default=YES State=UP
"""


def start_slurm(hosts, folder):
    for host in hosts:
        host.variables["SLURM_CONF"] = write(folder / "slurm.conf", SLURM.format(folder=folder))
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    hosts[0].run("mungekey", "--create", f"--keyfile={folder}/munge.key")
    hosts[0].run("munged", "--force", f"--socket={folder}/munge.sock", *files)
    hosts[0].run("slurmctld", "-c")
    for host in hosts:
        host.run("slurmd", "-N", host.name)
    wait_until(lambda: hosts[0].run("sinfo", "-h", "-t", "idle", "-o", "%D", code=None).stdout.strip() == "2")
