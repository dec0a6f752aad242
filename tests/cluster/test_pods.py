"""The pods of an Indexed Job, on two hosts that have the names which Kubernetes would give them."""

import pytest
from hosts import ADDRESSES
from support import finish, write

SUM = "import core\nwith core.Runtime(timeout=60) as rt: print(rt.global_rank, 'of', rt.all_reduce(1))"


@pytest.mark.parametrize("command", ["python", "core run"])
def test_pods_find_the_first_one_by_their_own_names(hosts, tmp_path, command):
    lines = [
        f"{four} train-{at}.pods.team.svc.cluster.local train-{at}" for at, (four, _) in enumerate(ADDRESSES.values())
    ]
    names, script = (
        write(tmp_path / "hosts", "\n".join(["127.0.0.1 localhost", *lines, ""])),
        write(tmp_path / "t.py", SUM),
    )
    pods = []
    for index, host in enumerate(hosts):
        line = f"hostname train-{index} && mount --bind {names} /etc/hosts && exec {command} {script}"
        variables = {"JOB_COMPLETION_INDEX": index, "NNODES": 2}
        pods.append(host.start("unshare", "--uts", "--mount", "sh", "-c", line, env=variables))
    assert [finish(pod).stdout[-7:] for pod in pods] == ["0 of 2\n", "1 of 2\n"]
