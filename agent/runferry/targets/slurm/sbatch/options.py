"""sbatch's options, brought to one spelling: the full, long one.

runferry passes on only what it has read here, so what it counts and refuses is what Slurm gets.
"""

import re
import shlex
from collections.abc import Iterator, Mapping

from runferry.errors import InputError
from runferry.model.data.plan import TextFile

Options = dict[str, str | bool]  # True: a flag. False: takes back what a lower level set

WITH_VALUE = frozenset(
    """account acctg-freq array batch bb bbf begin chdir cluster cluster-constraint clusters comment constraint
    container container-env container-id container-image container-mounts container-name container-save
    container-workdir core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot
    dependency distribution error exclude export export-file extra extra-node-info gid gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep
    licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile
    nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket ntasks-per-tres
    open-mode output partition power prefer priority profile qos reservation segment signal sockets-per-node
    switches tasks-per-node thread-spec threads-per-core time time-min tmp tres-bind tres-per-task uid
    wait-all-nodes wckey wrap""".split()  # noqa: SIM905
)
FLAGS = frozenset(  # a few of them take a value after `=`
    """container-entrypoint container-entrypoint-log container-mount-home container-readonly
    container-remap-root container-writable contiguous exclusive external get-user-env help hold ignore-pbs
    nice no-container-entrypoint no-container-mount-home no-container-remap-root no-kill no-requeue
    oom-kill-step overcommit oversubscribe parsable propagate quiet reboot requeue resv-ports spread-job
    stepmgr test-only usage use-min-nodes verbose version wait""".split()  # noqa: SIM905
)
SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint",
    "c": "cpus-per-task", "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus",
    "H": "hold", "h": "help", "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses",
    "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output",
    "p": "partition", "Q": "quiet", "q": "qos", "S": "core-spec", "s": "oversubscribe", "t": "time",
    "V": "version", "v": "verbose", "W": "wait", "w": "nodelist", "x": "exclude",
}  # fmt: skip
ALIASES = {"tasks-per-node": "ntasks-per-node", "cluster": "clusters", "ntasks-per-tres": "ntasks-per-gpu"}

FORBIDDEN = {
    "wrap": "it would replace the job's script",
    "wait": "runferry does the waiting",
    "export-file": "it would replace the job's environment; use `env`",
    "clusters": "runferry could not see the job; use a target whose `defaults` name that one cluster",
    **dict.fromkeys(("uid", "gid"), "runferry could not see a job of another user"),
    **dict.fromkeys(("container", "container-id"), "runferry could not see the job's files; use `image`"),
    **dict.fromkeys(("test-only", "help", "usage", "version", "external"), "no job would run"),
}


def full_name(name: str, where: str) -> str:
    """As getopt does: any unambiguous start of a name will do. A plugin's option stays as it is."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name, re.ASCII | re.IGNORECASE):
        raise InputError(f"{where}: {name!r} is not the name of an sbatch option")
    known = WITH_VALUE | FLAGS
    meant = {name} if name in known else {option for option in known if option.startswith(name)}
    names = sorted({ALIASES.get(option, option) for option in meant}) or [name]
    if len(names) > 1:
        raise InputError(f"{where}: --{name} is ambiguous: it could be --{' or --'.join(names)}")
    return names[0]


def cluster_in(defaults: Mapping[str, str | int | bool]) -> str | None:
    """The one cluster that a target's commands address, where it is not the host's own."""
    name = defaults.get("clusters")
    is_one = isinstance(name, str) and re.fullmatch(r"[\w.-]+", name) and name.lower() != "all"
    return str(name) if is_one else None


def checked(name: str, value: str | bool, where: str, cluster: str | None) -> str | bool:
    if name in FORBIDDEN and value is not False and (name, value) != ("clusters", cluster):
        raise InputError(f"{where}: --{name} is not allowed: {FORBIDDEN[name]}")
    if name in WITH_VALUE and value is True:
        raise InputError(f"{where}: --{name} needs a value")
    if isinstance(value, str) and not value.isprintable():
        raise InputError(f"{where}: the value of --{name} must be one line of printable text")
    if name == "dependency" and "singleton" in str(value):
        raise InputError(
            f"{where}: --dependency=singleton cannot work, as runferry names the job; use `concurrency`"
        )
    return value


def from_mapping(mapping: Mapping[str, str | int | bool], where: str, cluster: str | None) -> Options:
    """A run file's `slurm:` or a target's `defaults`."""
    options: Options = {}
    for key, value in mapping.items():
        name = SHORT.get(key.lstrip("-")) or full_name(key.removeprefix("--"), where)
        options[name] = checked(name, value if isinstance(value, bool) else str(value), where, cluster)
    return options


def from_script(script: TextFile, cluster: str | None = None) -> list[Options]:
    """A script's #SBATCH lines: one set for each component of a heterogeneous job."""
    components: list[Options] = [{}]
    for number, line in enumerate(script.text.split("\n"), start=1):
        if line.strip() and not line.lstrip().startswith("#"):
            break  # sbatch reads no further than the first command
        if not line.startswith("#SBATCH"):
            continue
        where = f"{script.path}:{number}"
        try:
            words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
        except ValueError as error:
            raise InputError(f"{where}: this #SBATCH line cannot be read: {error}") from None
        if words and words[0].lower() in ("hetjob", "packjob"):
            components.append({})
            continue
        for name, value in _read_words(words, where):
            components[-1][name] = checked(name, value, where, cluster)
    return components


def _read_words(words: list[str], where: str) -> Iterator[tuple[str, str | bool]]:
    while words:
        word = words.pop(0)
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = full_name(name, where)
            is_plugins = name not in WITH_VALUE | FLAGS
            if equals:
                yield name, value
            elif words and (name in WITH_VALUE or (is_plugins and not words[0].startswith("-"))):
                yield name, words.pop(0)
            else:
                yield name, True
        elif word.startswith("-") and word[1:2] in SHORT:
            name, rest = SHORT[word[1]], word[2:]
            if name in WITH_VALUE or (name == "no-kill" and rest):
                yield name, rest or (words.pop(0) if words else True)
            else:
                yield name, True
                if rest:
                    words.insert(0, f"-{rest}")  # as in -OW
        else:
            raise InputError(f"{where}: {word!r} is not an sbatch option")


def as_arguments(options: Options) -> list[str]:
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
