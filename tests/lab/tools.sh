#!/usr/bin/env bash
# Installs the programs that tests marked `tools` drive. Debian 12, as root; needs micromamba.
#
#   tools.sh up|down DIR
set -euo pipefail
DIR=$(realpath -m "${2:?usage: tools.sh up|down DIR}")
[[ $1 == up ]] || exit 0

DEBIAN=(bindfs ccache chromium curl jq fonts-dejavu-core git-lfs libmpich-dev mpich python3-venv systemd)
CONDA=(act actionlint apptainer)

mkdir -p "$DIR"
if [[ $(dpkg-query -Wf '${db:Status-Status}\n' "${DEBIAN[@]}" 2>&1 | sort -u) != installed ]]; then
    apt=(apt-get -qq -o DPkg::Lock::Timeout=600)
    "${apt[@]}" update
    DEBIAN_FRONTEND=noninteractive "${apt[@]}" install -y --no-install-recommends "${DEBIAN[@]}" >"$DIR/apt.log"
fi
if [[ $(cat "$DIR/conda/.installed" 2>/dev/null) != "${CONDA[*]}" ]]; then
    rm -rf "$DIR/conda"
    micromamba create -y -q -p "$DIR/conda" --override-channels -c conda-forge "${CONDA[@]}" >"$DIR/conda.log"
    echo "${CONDA[*]}" >"$DIR/conda/.installed"
fi
if [[ ! -x $DIR/conda/bin/promtool ]]; then # unpacked, since installing the package would start a server
    (cd "$DIR" && apt-get -qq update && apt-get -qq download prometheus)
    dpkg-deb --fsys-tarfile "$DIR"/prometheus_*.deb | tar -x -C "$DIR/conda" --strip-components=2 ./usr/bin/promtool
    rm "$DIR"/prometheus_*.deb
fi
echo "export TOOLS_BIN=$DIR/conda/bin" >"$DIR/env"
