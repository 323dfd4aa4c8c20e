#!/usr/bin/env bash
# Installs what users run on clusters, for the tests marked `workloads`. Debian 12, as root; needs micromamba.
#
#   workloads.sh up|down DIR
#
# DIR/env names three folders for a job's PATH: TORCH_BIN (Python with PyTorch for the CPU, Lightning, submitit and py-spy),
# MPICH_BIN and OPENMPI_BIN (mpicc, mpirun and mpiexec). Plain `mpicc` is MPICH's. The rest is in /usr/bin.
# WHEELS is a folder from which a job's pip can install setuptools and pytest.
set -euo pipefail
DIR=$(realpath -m "${2:?usage: workloads.sh up|down DIR}")
[[ $1 == up ]] || exit 0

DEBIAN=(ccache cmake elfutils gdb libmpich-dev libopenmpi-dev make mpich openmpi-bin)
CONDA=(python=3.12 'pytorch=2.*=cpu_generic*' numpy pytorch-lightning submitit py-spy)

umask 022
mkdir -p "$DIR"
if [[ $(dpkg-query -Wf '${db:Status-Status}\n' "${DEBIAN[@]}" 2>&1 | sort -u) != installed ]]; then
    apt=(apt-get -qq -o DPkg::Lock::Timeout=600)
    "${apt[@]}" update
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "${DEBIAN[@]}" >"$DIR/apt.log"
fi
update-alternatives --quiet --set mpi /usr/bin/mpicc.mpich
update-alternatives --quiet --set mpirun /usr/bin/mpirun.mpich
for mpi in mpich openmpi; do
    for command in mpicc mpirun mpiexec; do # not links, since these programs go by their own names
        printf '#!/bin/sh\nexec %s "$@"\n' "$command.$mpi" | install -D /dev/stdin "$DIR/$mpi/$command"
    done
done
if [[ $(cat "$DIR/torch/.installed" 2>/dev/null) != "${CONDA[*]}" ]]; then
    rm -rf "$DIR/torch"
    micromamba create -y -q -p "$DIR/torch" --override-channels -c conda-forge "${CONDA[@]}" >"$DIR/conda.log"
    echo "${CONDA[*]}" >"$DIR/torch/.installed"
fi
[[ -d $DIR/wheels ]] || "$DIR/torch/bin/python" -m pip download -q -d "$DIR/wheels" setuptools pytest
cat >"$DIR/env" <<END
export TORCH_BIN=$DIR/torch/bin
export MPICH_BIN=$DIR/mpich
export OPENMPI_BIN=$DIR/openmpi
export WHEELS=$DIR/wheels
END
