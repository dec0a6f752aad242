"""The two variables from which TorchTPU forms a slice: its shape, and an address for each rank."""

from __future__ import annotations

import contextlib
import math
import random
import re
import socket
from collections import Counter
from collections.abc import Mapping, Sequence

import core
from plugins_tpu.host import Tpus

TOPOLOGY, ADDRESSES, HOSTS = "TORCH_TPU_TOPOLOGY", "TORCH_TPU_SLICEBUILDER_ADDRESSES", "TPU_WORKER_HOSTNAMES"
HOW_TO_JOIN = (
    f"On a pod, start one `core run SCRIPT` on every host, with its shape in {TOPOLOGY}, such as 4x4, and unless a "
    f"scheduler starts them, with the hosts in {HOSTS} and each one's place there in TPU_WORKER_ID"
)
_LOCAL_PORTS = range(10000, 20000)
_FIRST_PORT = 8070  # as in TorchTPU's own launch scripts


def listed(environ: Mapping[str, str], name: str) -> list[str]:
    return environ.get(name, "").replace(",", " ").split()


def number(environ: Mapping[str, str], name: str, least: int, most: int) -> int | None:
    if not (text := environ.get(name, "").strip()):
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise core.CoreError(f"{name}={text!r} is not valid. It has to be a whole number from {least} to {most}.")
    return int(text)


def host_index(environ: Mapping[str, str]) -> int | None:
    """Return this host's place in the list of the pod's hosts, if a variable gives it."""
    last = len(listed(environ, HOSTS)) - 1
    index = number(environ, "TPU_WORKER_ID", 0, last)
    return number(environ, "JOB_COMPLETION_INDEX", 0, last) if index is None else index


def given_topology(environ: Mapping[str, str], tpus: Tpus) -> tuple[int, ...] | None:
    """Read the slice's shape from TorchTPU's variable, or from the one that GKE sets."""
    for name in (TOPOLOGY, "TPU_TOPOLOGY"):
        if text := environ.get(name, "").strip():
            if not re.fullmatch(r"[1-9][0-9]{0,3}(\s*[,xX]\s*[1-9][0-9]{0,3}){1,3}", text):
                raise core.CoreError(
                    f"{name}={text!r} is not valid. Give the shape of the slice, such as 4x4 or 2,2,4."
                )
            sizes, per_chip = [int(size) for size in re.findall(r"[0-9]+", text)], tpus.generation.devices_per_chip
            return (*sizes, *[1, per_chip][len(sizes) - 2 : 1 + (per_chip > 1)])
    return None


def sign_of_a_pod(environ: Mapping[str, str], tpus: Tpus) -> str | None:
    """Name what shows other hosts, where no variable lists them."""
    if (index := environ.get("TPU_WORKER_ID", "").strip()) not in ("", "0"):
        return f"TPU_WORKER_ID={index}"
    with contextlib.suppress(core.CoreError):  # `variables` reports it
        if (size := math.prod(given_topology(environ, tpus) or ())) > tpus.count:
            return f"The topology, with {size} devices,"
    return None


def addresses_on(environ: Mapping[str, str], hosts: Sequence[str]) -> str:
    """Give each rank a port on its host. `hosts` has a name for each rank."""
    first, seen, addresses = number(environ, "TORCH_TPU_BASE_PORT", 1, 65000) or _FIRST_PORT, Counter[str](), []
    for host in hosts:
        addresses.append(f"{host}:{first + seen[host]}")
        seen[host] += 1
    return ",".join(addresses)


def variables(environ: Mapping[str, str], tpus: Tpus, ranks: int) -> dict[str, str]:
    """Return the variables for `ranks` ranks on this host. The user's own values stay, where they fit.

    All devices of a pod's host join the pod. If no variable lists its hosts, the addresses are left for later.
    """
    topology, hosts = given_topology(environ, tpus), listed(environ, HOSTS)
    is_pod = ranks == tpus.count and (len(hosts) > 1 or math.prod(topology or ()) > ranks)
    if is_pod and not topology:
        raise core.CoreError(
            f"{HOSTS} names {len(hosts)} hosts, but no variable gives the shape of their slice. Set {TOPOLOGY} on each "
            "to the topology that the pod was created with, such as 4x4."
        )
    if not is_pod and (not topology or math.prod(topology) != ranks):
        topology = tpus.generation.topologies.get(ranks)
    if not topology:
        if ranks == 1:  # TorchTPU runs one device on its own, with no slice
            return {}
        counts = sorted({1, *(count for count in tpus.generation.topologies if count <= tpus.count)})
        raise core.CoreError(
            f"A host with {tpus.generation.name} cannot run {ranks} ranks. It can run "
            f"{' or '.join(map(str, counts))}: ask for that many devices, or start that many ranks on it."
        )
    found, size = {TOPOLOGY: ",".join(map(str, topology))}, math.prod(topology)
    if len(given := listed(environ, ADDRESSES)) == size:
        found[ADDRESSES] = ",".join(given)
    elif not is_pod:
        found[ADDRESSES] = ",".join(f"localhost:{port}" for port in _free_ports(ranks))
    elif len(hosts) < 2:
        found[ADDRESSES] = ""
    elif len(hosts) * ranks == size:
        found[ADDRESSES] = addresses_on(environ, [host for host in hosts for _ in range(ranks)])
    else:
        raise core.CoreError(
            f"The slice {found[TOPOLOGY]} has {size} devices, but {HOSTS} names {len(hosts)} hosts with {ranks} each. "
            f"Correct that list or {TOPOLOGY}."
        )
    return found


def _free_ports(count: int) -> list[int]:
    """Draw ports from below those that Linux hands out, which any connection could take before the ranks start."""
    ports = []
    for port in random.SystemRandom().sample(_LOCAL_PORTS, len(_LOCAL_PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise core.CoreError(f"This host has no {count} free ports from 10000 to 19999. Name others in {ADDRESSES}.")
