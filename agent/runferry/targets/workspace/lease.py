"""The lease that keeps a second daemon off a workspace.

Each taking or renewal makes the next numbered link, which only one contender can do, on NFS too.
Time is the host's, so the daemons' clocks need not agree. Jobs can write to the folder, so whatever
in it is not a possible lease is passed over.
"""

from shlex import quote

from runferry.model.common.wording import escaped
from runferry.targets.interface import LeaseHeldError
from runferry.targets.workspace.folder import Folder

MAX_SECONDS = 300  # a link that claims to last longer is no lease

_HELD = 75
_SCRIPT = f"""
[ -d lease ] && [ ! -L lease ] || rm -f lease
mkdir -p lease || exit
[ -r lease ] && [ -w lease ] && [ -x lease ] || chmod u+rwx lease
cd lease || exit
number='[1-9][0-9]{{0,14}}'
# Sets `last` and `lease` to the name and text of the latest lease, and `junk` to the numbers that are none.
latest() {{
    last=0 lease= junk=' '
    for name in [1-9]*; do
        [[ $name =~ ^$number$ ]] || continue
        text=$(readlink "$name") now=$(date +%s)
        if [[ $text =~ ^($number)\\ . ]] && ((BASH_REMATCH[1] <= now + {MAX_SECONDS} + 1)); then
            ((name < last)) || last=$name lease=$text
        elif [ "$text" ] || [ -e "$name" ]; then
            junk="$junk$name "
        fi
    done
}}
for _ in 1 2 3 4 5; do
    latest
    now=$(date +%s) previous=$last next=$((last + 1))
    if [ "$lease" ] && [ "${{lease%% *}}" -gt "$now" ] && [ "${{lease#* }}" != "$holder" ]; then
        echo "${{lease#* }}"
        exit {_HELD}
    fi
    while [[ $junk == *" $next "* ]]; do next=$((next + 1)); done
    [[ $next =~ ^$number$ ]] || {{ rm -f "$last"; continue; }}
    ln -s "$((now + seconds)) $holder" "$next" || continue
    latest
    [ "$last" = "$next" ] || continue
    for name in [1-9]*; do
        [[ $name =~ ^$number$ ]] || continue
        if ((name < previous)) || [[ $junk == *" $name "* ]]; then rm -f "$name" 2>/dev/null; fi
    done
    exit 0
done
exit 1
"""


async def hold_lease(folder: Folder, holder: str, seconds: float) -> None:
    # The host's clock is read in whole seconds, so one is added.
    whole_seconds = min(int(seconds), MAX_SECONDS) + 1 if seconds else 0
    result = await folder.host.run(f"{folder.enter}holder={quote(holder)} seconds={whole_seconds}{_SCRIPT}")
    if result.code == _HELD:
        if seconds:
            raise LeaseHeldError(
                f"{folder.layout.root} is held by another daemon: {escaped(result.text.strip())}"
            )
    else:
        result.checked(f"take the lease in {folder.layout.root}")
