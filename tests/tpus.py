"""Machines with the double of TorchTPU. See tests/doubles/torchtpu."""

import os

from support import LIKE_NCCL, ROOT, write

V4, V6E, V7 = "0x005e", "0x006f", "0x0076"


def tpu_host(folder, chips, kind=V4):
    """Make a machine's files in `folder`, and return the variables with which a process runs on it."""
    folder.mkdir(exist_ok=True)
    for chip in range(chips):
        card = write(folder / f"sys/bus/pci/devices/0000:00:0{chip}.0/vendor", "0x1ae0\n").parent
        write(card / "device", f"{kind}\n")
        (card / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{chip}")
        write(folder / f"dev/vfio/{chip}", "")
    path = os.pathsep.join([str(ROOT / "tests/doubles/torchtpu"), LIKE_NCCL["PYTHONPATH"]])
    return {"PYTHONPATH": path, "SIMTPU_ROOT": folder, "CORE_DISABLE_PLUGINS": "simccl"}
