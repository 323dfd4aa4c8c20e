"""How #SBATCH lines, keys and defaults become sbatch's arguments, and what is counted or refused."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from runferry.errors import InputError
from runferry.model.config.sections import SlurmConfig
from runferry.model.data.plan import Mount, TextFile
from runferry.targets.interface import Launch, Login
from runferry.targets.slurm import kind
from runferry.targets.slurm.pyxis import enroot_credentials, enroot_name
from runferry.targets.slurm.sbatch import options
from runferry.targets.slurm.sbatch.components import components_of, minutes_in
from tests.support.slurm import make_spec

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def config(**keys):
    return SlurmConfig(**{"kind": "slurm", "workspace": "/nfs/ci", **keys})


def script(*lines):
    return "#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in lines) + "true\n"


def read(text):
    return options.from_script(TextFile(path="job.sub", text=text))


def inspect(*lines, defaults=None, **keys):
    return kind.inspect(config(defaults=defaults or {}), make_spec(script=script(*lines), **keys))


def test_directives_are_read_as_sbatch_reads_them():
    text = """#!/bin/bash
#SBATCH -N 2    # two nodes

# a comment
#SBATCH -J "my job" -Op batch --qos high
#SBATCH\t-t10 --container-image=a.io\\#b --part=gpu --site-flag=1 --site-value x
##SBATCH --wait
  #SBATCH --wait
echo
#SBATCH --wait
"""
    assert read(text) == [
        {
            "nodes": "2",
            "job-name": "my job",
            "overcommit": True,
            "partition": "gpu",
            "qos": "high",
            "time": "10",
            "container-image": "a.io#b",
            "site-flag": "1",
            "site-value": "x",
        }
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *[(line, "--wait is not allowed") for line in ("--wait", "-W", "-OW", "-N2 -W")],
        *[(line, "--wrap is not allowed") for line in ("--wrap=x", "--wr x")],
        *[(line, "--clusters is not allowed") for line in ("-M other", "-Mother", "--cluster=x")],
        ("--ui=0", "--uid is not allowed"),
        ("--export-f=x", "--export-file is not allowed"),
        ("--test", "--test-only is not allowed"),
        ("--wai", "ambiguous"),
        ("-d singleton", "concurrency"),
        ("-J 'open", "cannot be read"),
        ("--nodes", "needs a value"),
        ("-N 2 stray", "'stray' is not an sbatch option"),
        ("-N 1 : -N 64", "':' is not an sbatch option"),
        ("-Z", "not an sbatch option"),
    ],
)
def test_a_bad_directive_is_refused_with_its_line(line, message):
    with pytest.raises(InputError, match=f"^ci/job.sub:3: .*{message}"):
        inspect("-N 1", line)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *[({"slurm": {name: True}}, "not allowed") for name in ("wait", "W", "--wait", "wra")],
        ({"slurm": {"comment": "x\n#SBATCH --wait"}}, "one line"),
        ({"slurm": {"nodes=1 --wait": True}}, "not the name"),
        ({"slurm": {"array": "3-1"}}, "not a list of indices"),
        ({"slurm": {"container-image": "x"}}, "as `image`"),
        ({"image": "--help"}, "not the name of an image"),
        ({"image": "x", "mounts": [Mount(source="/a,/etc", destination="/b")]}, "cannot hold"),
        ({"image": "x", "mounts": [Mount(source="pvc:data", destination="/b")]}, "is a path"),
    ],
)
def test_a_bad_key_is_refused_with_its_place(keys, message):
    with pytest.raises(InputError, match=f"^ci.yml:3: .*{message}"):
        kind.inspect(config(), make_spec("true", **keys))


@pytest.mark.parametrize(("own", "asked"), [("a", "b"), ("a", "a,b"), ("a,b", "a,b"), ("all", "all")])
def test_only_the_one_cluster_of_the_target_may_be_named(own, asked):
    with pytest.raises(InputError, match="--clusters is not allowed"):
        inspect(f"-M {asked}", defaults={"clusters": own})


def test_keys_override_directives_which_override_defaults():
    spec = make_spec(
        script=script("-N 4 -p own --mem-per-cpu=1G --gres=gpu:2,nvme:1 --exclusive --ntasks-per-node=4"),
        nodes=2, gpus_per_node=8, cpus_per_node=32, memory_bytes=2**30, timeout_minutes=0.5,
        slurm={"exclusive": False, "qos": "ci"},
    )  # fmt: skip
    assert components_of({"partition": "batch", "account": "ci", "qos": "low"}, spec) == [
        {
            "account": "ci",
            "partition": "own",
            "qos": "ci",
            "nodes": "2",
            "time": "1",
            "mem": "1024M",
            "gres": "gpu:8,nvme:1",
            "ntasks-per-node": "4",
            "cpus-per-task": "8",
        }
    ]


@pytest.mark.parametrize(
    ("lines", "nodes", "gpus"),
    [
        ([], 1, 0),
        (["-N 2-4 --gres=gpu:a100:2"], 4, 8),
        (["-N2 --gres=gres/gpu"], 2, 2),
        (["--nodes 2 --gpus-per-n a100:2,h100:1"], 2, 6),
        (["-N 2 -G 5"], 2, 5),
        (["-n 9 --tasks-per-node=4 --gpus-per-task=2"], 3, 18),
        (["-N 2 --ntasks-per-node=4 --tres-per-task=gres/gpu=1"], 2, 8),
        (["-N 1 -n 8 --ntasks-per-gpu=2"], 1, 4),
        (["-w n[1-3,7],m1"], 5, 0),
        (["-N 2 --gpus-per-node=8 --array=0-15:4,1%1"], 10, 80),
        (["-N 2 -G 4", "hetjob", "-N 3 --gres=gpu:1"], 5, 7),
        (["-N 2 --exclusive --gpus-per-node=8"], 2, 16),
        (["-N 2 --exclusive"], 2, "--exclusive"),
        (["-n 64"], "--ntasks", 0),
        (["-G 16"], "--gpus", 16),
        (["-N 1k"], "--nodes=1k", 0),
        (["-N 1 --gres=gpu:1k"], 1, "--gres"),
        (["-F hosts"], "--nodefile", 0),
        (["-N 1 --gpus-per-socket=2"], 1, "--gpus-per-socket"),
    ],
)
def test_demand_is_totalled_or_says_why_not(lines, nodes, gpus):
    demand = inspect(*lines)
    for expected, counted in ((nodes, demand.nodes), (gpus, demand.gpus)):
        assert counted == (expected if isinstance(expected, int) else None)
        assert counted is not None or expected in demand.uncountable


def test_demand_names_every_partition_account_and_image():
    lines = ["-p a,b -t 1:00:00 --container-im=x.io\\#y", "hetjob", "-A other -t 2-0"]
    demand = inspect(*lines, defaults={"partition": "batch", "account": "ci"})
    assert (demand.partitions, demand.accounts) == (("a", "b", "batch"), ("ci", "other"))
    assert (demand.images, demand.minutes) == (("x.io#y",), 2880)
    assert [inspect().minutes, inspect("-t 5", timeout_minutes=0.5).minutes] == [360, 0.5]
    assert (inspect("-t 0").minutes, inspect("-t 0").uncountable) == (None, "--time=0 sets no limit")


def test_times():
    times = {"90": 90, "1:30": 2, "1:00:00": 60, "1-2": 1560, "1-0:30": 1470, "0-0:1:1": 2, "UNLIMITED": None}
    assert {time: minutes_in(time) for time in times} == times


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ("ghcr.io/nvidia/jax:axlearn", "ghcr.io#nvidia/jax:axlearn"),
        ("nvcr.io#nvidia/jax", "nvcr.io#nvidia/jax"),
        ("ubuntu:24.04", "registry-1.docker.io#library/ubuntu:24.04"),
        ("reg:5000/a/b:tag@sha256:ab", "reg:5000#a/b:sha256:ab"),
        ("/images/jax.sqsh", "/images/jax.sqsh"),
    ],
)
def test_images_in_enroots_spelling(image, name):
    assert enroot_name(image) == name


@pytest.mark.parametrize("password", ["$(id)", "two words", "a\nmachine evil"])
def test_a_password_that_enroot_would_misread_is_refused_unshown(password):
    with pytest.raises(InputError) as refusal:
        enroot_credentials([Login("ghcr.io", "ci", password)])
    assert password not in str(refusal.value)


def test_the_preview_has_the_arguments_and_scripts_and_no_secret():
    spec = make_spec("make test", image="ghcr.io/a/b", entrypoint=True, nodes=2, secrets=("TOKEN",))
    launch = Launch(
        "r", spec, "rf-0123abcd-job-1", None, {"TOKEN": "s3cr3t"}, [Login("ghcr.io", "ci", "s3cr3t")]
    )
    preview = kind.preview(config(), launch)
    assert all(text in preview for text in ("--nodes=2", "make test", "/nfs/ci/rf-0123abcd/", "ghcr.io#a/b"))
    assert "s3cr3t" not in preview
    assert "#SBATCH" not in preview


@pytest.mark.parametrize(
    "keys", [{"workspace": "ci"}, {"workspace": "/nfs/%u"}, {"ssh": "ssh://login"}, {"ssh": "login:port"}]
)
def test_a_config_that_slurm_or_ssh_would_misread_is_refused(keys):
    with pytest.raises(ValidationError):
        config(**keys)


@st.composite
def spelled_options(draw):
    allowed = options.WITH_VALUE - {*options.FORBIDDEN, *options.ALIASES, "dependency"}
    name = draw(st.sampled_from(sorted(allowed)))
    value = draw(st.text("ab-=:,#%$'\"\\ é", min_size=1))
    others = (options.WITH_VALUE | options.FLAGS) - {name}
    starts = [
        name[:n] for n in range(1, len(name)) if not any(other.startswith(name[:n]) for other in others)
    ]
    forms = [f"--{start}{joint}" for start in (name, *starts) for joint in "= "]
    forms += [
        f"-{letter}{joint}" for letter, long in options.SHORT.items() if long == name for joint in ("", " ")
    ]
    return name, value, draw(st.sampled_from(forms)) + shlex.quote(value)


@SEEDED
@given(st.lists(spelled_options(), max_size=4))
def test_any_spelling_of_an_option_reads_the_same(spelled):
    assert read(script(*(f"{text} # why" for _, _, text in spelled))) == [
        {name: value for name, value, _ in spelled}
    ]


PIECES = [*" -='\\#WONnGatw20,:[]%", "--", " --", " -", "wait", "wrap", "gres=gpu"]


@SEEDED
@given(st.lists(st.sampled_from(PIECES)))
def test_any_directive_is_refused_or_yields_nothing_forbidden(pieces):
    try:
        inspect("".join(pieces))
    except InputError:
        return
    for name in read(script("".join(pieces)))[0]:
        assert name in options.WITH_VALUE | options.FLAGS or not any(
            f.startswith(name) for f in options.FORBIDDEN
        )
        assert name not in options.FORBIDDEN
