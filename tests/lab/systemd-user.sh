#!/usr/bin/env bash
# Runs a command beside a real `systemd --user`, in namespaces that end with it. Debian 12, as root, cgroup v1.
#
#   HOME=DIR systemd-user.sh COMMAND...    the manager reads its units from DIR/.config/systemd/user
set -euo pipefail
GROUP=/sys/fs/cgroup/systemd$(awk -F: '$2 == "name=systemd" {print $3}' /proc/self/cgroup)
GROUP=${GROUP%/}/user-lab-$$

remove_group() { # it stays busy until the namespace's processes are gone
    for _ in {1..100}; do find "$GROUP" -depth -type d -exec rmdir {} + 2>/dev/null && return; sleep 0.1; done
}

inside() {
    mount -t tmpfs tmpfs /sys/fs/cgroup
    mount --mkdir -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
    mount -t tmpfs tmpfs /run
    export XDG_RUNTIME_DIR=/run/user/$UID
    install -d -m 700 /run/systemd/system "$XDG_RUNTIME_DIR"
    /lib/systemd/systemd --user </dev/null >/dev/null &
    for _ in {1..600}; do [[ -S $XDG_RUNTIME_DIR/systemd/private ]] && break; sleep 0.1; done
    "$@"
}

mkdir "$GROUP"
trap remove_group EXIT
(
    echo 0 >"$GROUP/cgroup.procs"
    exec unshare --cgroup --mount --pid --fork --kill-child --mount-proc bash -ec "$(declare -f inside); inside \"\$@\"" - "$@"
)
