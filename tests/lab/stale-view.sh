#!/usr/bin/env bash
# Runs a command that sees a folder as an NFS client would, while everything else sees it as it is.
#
#   stale-view.sh FOLDER COMMAND...
#
# Sizes and times are cached for 3 s, names and "no such file" for 30 s. A listing is always fresh.
# It is a model of NFS's caches, made with bindfs. Needs root. The view ends with the command.
set -euo pipefail
exec unshare --mount bash -c '
    before=$(stat -c %d "$0")
    setpriv --pdeathsig KILL bindfs -f --no-allow-other -o attr_timeout=3,entry_timeout=30,negative_timeout=30 "$0" "$0" &
    while [ "$(stat -c %d "$0")" = "$before" ]; do kill -0 $! || exit; sleep 0.02; done
    exec "$@"' "$@"
