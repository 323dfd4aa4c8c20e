#!/usr/bin/env bash
# Makes a Python environment with the client's pinned dependencies and this very copy of runferry.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$RUNNER_TEMP/runferry-client-$(cksum <<<"$root" | cut -d' ' -f1)

find_python() {
    local candidate
    for candidate in python3 python3.{14,13,12,11} "${RUNNER_TOOL_CACHE:-}"/Python/3.*/*/bin/python3; do
        if "$candidate" -I -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "::error title=runferry::No Python 3.11 or newer with venv. Run actions/setup-python first." >&2
    return 1
}

if [[ ! -e $venv/ready ]]; then
    python=$(find_python)
    "$python" -I -m venv --clear --without-pip "$venv"
    packages=$("$venv/bin/python" -I -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    # Installing pip costs more than all the rest, so the runner's own is used if it has one.
    if ! "$python" -I -c 'import pip' 2>/dev/null; then
        python=$venv/bin/python
        "$python" -I -m ensurepip >/dev/null
    fi
    "$python" -I -m pip install --quiet --disable-pip-version-check --no-compile --target "$packages" \
        --no-deps --only-binary :all: --requirement "$root/action/requirements.txt"
    echo "$root/agent" >"$packages/runferry.pth"
    touch "$venv/ready"
fi
echo "python=$venv/bin/python" >>"$GITHUB_OUTPUT"
