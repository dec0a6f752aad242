"""The contract for whatever started this process."""

from __future__ import annotations

from collections.abc import Collection, Sequence


class Environment:
    """Where this process stands among the ranks. The defaults describe a process on its own.

    Any value may be a property, if it is known only inside the worker.

    Attributes:
        name: The offer's name. Filled in if left empty.
        world_size: The number of ranks.
        global_rank: This rank, among all.
        local_rank: This rank, among those of its machine.
        node_rank: The index of this machine.
        local_world_size: The number of ranks on this machine.
        main_address: The host where the ranks meet.
        main_port: The port where they meet.
        spare_ports: The ports to try, in order, if another job or program has `main_port`. They need a `job_id`.
        listens: This rank opens the port, so it has to be on that host. `None` leaves it to rank 0.
        job_id: Tells this job's ranks from another's, should both come to one port.
        creates_processes_externally: Something else has started the ranks.
        has_other_machines: The device's own runtime joins this machine to others, although `world_size` is 1 so far.
        may_bind_devices: The launcher may show each rank its own device only, which then has index 0.
        unknown: The names of the values above that are only guesses until `locate` has been called.
        ends_at_first_exit: The launcher kills all ranks when one fails, so a report is printed before any rank exits.
        hosts: Each rank's host name. The strategy sets it once the ranks have met, before it binds the device.
    """

    name: str = ""
    world_size: int = 1
    global_rank: int = 0
    local_rank: int = 0
    node_rank: int = 0
    local_world_size: int = 1
    main_address: str | None = None
    main_port: int | None = None
    spare_ports: Sequence[int] = ()
    listens: bool | None = None
    job_id: str = ""
    creates_processes_externally: bool = False
    has_other_machines: bool = False
    may_bind_devices: bool = False
    unknown: Collection[str] = ()
    ends_at_first_exit: bool = False
    hosts: Sequence[str] = ()

    def option_names(self) -> Collection[str]:
        """List the keys that `config.options[name]` may hold. The runtime refuses others."""
        return ()

    def locate(self, hosts: Sequence[str]) -> None:
        """Learn each rank's host name once the ranks have met, to fill in what the launcher did not say."""

    def cancel(self) -> None:
        """Have the launcher kill all ranks. Called after the report of a hang, if a rank is stopped or lost."""
