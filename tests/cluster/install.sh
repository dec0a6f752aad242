#!/bin/sh
# Install Debian's Slurm, Open MPI and MPICH, unless they are there.
set -eu
PATH=$PATH:/usr/sbin:/sbin
for program in slurmctld slurmd srun munged mpirun.openmpi mpirun.mpich ip; do
    command -v "$program" >/dev/null && continue
    # Installing would start the machine's own daemons, which the tests do not use.
    if [ ! -e /usr/sbin/policy-rc.d ]; then
        trap 'rm /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
        chmod +x /usr/sbin/policy-rc.d
    fi
    apt-get update --quiet
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends \
        slurmctld slurmd slurm-client munge openmpi-bin mpich iproute2
    break
done
