#!/bin/sh
# Stands in for a build: it leaves a program in the folder given.
set -eu
mkdir -p "$1"
printf '#!/bin/sh\necho $(($1 * $1))\n' >"$1/square"
chmod +x "$1/square"
