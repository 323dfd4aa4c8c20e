#!/usr/bin/env bash
# The Slurm lab on Slurm 24.11, in a Debian 13 tree. Debian 12, as root.
#
#   slurm-24.11.sh up|down        the first `up` installs the tree
#   slurm-24.11.sh run COMMAND... a command, such as pytest or squeue, with that lab and that release's clients
#
# The tree lies in LAB_TREE. The lab has a folder, ports and a user of its own, so it can run beside the usual one.
set -euo pipefail
HERE=$(dirname "$(realpath "$0")") TREE=${LAB_TREE:-/var/tmp/runferry-trixie}
PROJECT=$(realpath "$HERE/../..")
export RUNFERRY_LAB=/tmp/runferry-lab-24.11 LAB_PORT=${LAB_PORT:-17200} LAB_USER=slurmlab2411
export SLURM_CONF=$RUNFERRY_LAB/slurm/etc/slurm.conf LAB_CONF=ScronParameters=enable

# Runs a command in the tree, with the project and its Python. The mounts last as long as the processes that use them.
inside() {
    local python
    python=$("$PROJECT/.venv/bin/python" -c 'import sys; print(sys.base_prefix)')
    [[ $python != /usr ]] || python= # the tree has its own
    TREE=$TREE SHARED="/proc /sys /dev /tmp $PROJECT $python" unshare --mount bash -ec '
        mount --bind "$TREE" "$TREE" # unshare works only under a root that is a mount
        for folder in $SHARED; do mkdir -p "$TREE$folder" && mount --rbind "$folder" "$TREE$folder"; done
        exec chroot "$TREE" env -C "$0" "$@"' "$PROJECT" "$@"
}

install_tree() {
    local apt=(apt-get -qq -o DPkg::Lock::Timeout=600 install -y --no-install-recommends)
    command -v debootstrap >/dev/null || "${apt[@]}" debootstrap
    [[ -e $TREE/etc/debian_version ]] || unshare --mount debootstrap --variant=minbase trixie "$TREE"
    install -m 755 <(printf '#!/bin/sh\nexit 101\n') "$TREE/usr/sbin/policy-rc.d" # no package starts a service
    cp /etc/hosts /etc/resolv.conf "$TREE/etc/"
    inside env DEBIAN_FRONTEND=noninteractive "${apt[@]}" slurmctld slurmd slurmdbd slurm-client munge \
        mariadb-server openssh-server openssh-client libpmix-dev libslurm-dev gcc libc6-dev tcsh procps hostname \
        util-linux libffi8 libsqlite3-0 curl git python3
}

case ${1:-} in
    up)
        [[ -e $TREE/usr/bin/python3 ]] || install_tree >"$TREE.log"
        # With Debian 13's libmariadb, slurmdbd dies on its first query. Debian 12's works.
        cp --remove-destination /usr/lib/*/libmariadb.so.3 "$TREE/usr/lib/$(uname -m)-linux-gnu/"
        inside tests/lab/lab.sh up slurm
        ;;
    down) inside tests/lab/lab.sh down slurm ;;
    run) inside "${@:2}" ;;
    *) echo "usage: slurm-24.11.sh up|down|run COMMAND..." >&2 && exit 2 ;;
esac
