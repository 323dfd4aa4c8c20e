#!/usr/bin/env bash
# Real servers for the tests, on loopback. Debian 12, as root.
#
#   lab.sh up|down [PART...]    parts: slurm s3 kubernetes registry tools workloads (default: all)
#
# Each part lives in $RUNFERRY_LAB/PART, and is up while that folder holds the file `env`.
set -euo pipefail
HERE=$(dirname "$(realpath "$0")") LAB=${RUNFERRY_LAB:-/tmp/runferry-lab}
ACTION=${1:?usage: lab.sh up|down [PART...]}
shift
[[ $# -gt 0 ]] || set -- slurm s3 kubernetes registry tools workloads

down() {
    bash "$HERE/$SCRIPT" down "$LAB/$1"
    rm -f "$LAB/$1/env"
    case $1 in
        slurm) rm -rf "${LAB:?}/$1" ;;
        s3) rm -rf "${LAB:?}/$1/data" ;;
    esac
}

up() {
    down "$1" # whatever an earlier run left
    install -d -m 755 "$LAB"
    bash "$HERE/$SCRIPT" up "$LAB/$1"
}

for part in "$@"; do
    case $part in
        kubernetes) SCRIPT=k8s-lab.sh ;;
        tools | workloads) SCRIPT=$part.sh ;;
        *) SCRIPT=$part-lab.sh ;;
    esac
    case $ACTION in
        up | down) "$ACTION" "$part" ;;
        *) echo "usage: lab.sh up|down [PART...]" >&2 && exit 2 ;;
    esac
done
