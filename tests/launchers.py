"""What Flux and PALS give a task besides variables."""

import ctypes
from ctypes import c_char, c_int, c_size_t

from support import write


def fake_flux(folder, answer):
    """Put a `flux` in the folder that runs the shell line `answer` for `flux hostlist local`."""
    write(folder / "flux", f'#!/bin/sh\n[ "$*" = "hostlist local" ] || exit 2\n{answer}\n').chmod(0o755)


def _structure(*kinds):
    return type("Structure", (ctypes.Structure,), {"_fields_": [(f"f{at}", kind) for at, kind in enumerate(kinds)]})


def write_apinfo(folder, hosts, nodes, version=5):
    """Write the file of PALS_APINFO as a C compiler lays it out. `nodes` has each rank's index into `hosts`."""
    header = _structure(c_int, c_size_t, *[c_size_t, c_size_t, c_int] * 5, *[c_size_t] * (3 if version > 1 else 0))
    triple, node = _structure(c_int, c_int, c_int), _structure(c_int, c_char * 64)
    tables = [
        [],  # network profiles
        [triple(len(nodes), 1, 1)],  # commands
        [triple(nodes[:rank].count(index), 0, index) for rank, index in enumerate(nodes)],
        [node(index, host.encode()) for index, host in enumerate(hosts)],
        [],  # network cards
    ]
    body, fields = b"", []
    for table in tables:
        fields += [ctypes.sizeof(table[0]) if table else 0, ctypes.sizeof(header) + len(body), len(table)]
        body += b"".join(map(bytes, table))
    (folder / "apinfo").write_bytes(bytes(header(version, ctypes.sizeof(header) + len(body), *fields)) + body)
    return folder / "apinfo"
