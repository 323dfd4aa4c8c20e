import pytest

from runferry.errors import InputError
from runferry.model.config.load import load_config
from runferry.model.config.toml_lines import line_of

HEAD = 'state_dir = "state"\n[github]\napp_id = 1\nprivate_key_file = "app.pem"\n'
SLURM = '[targets.dgx]\nkind = "slurm"\nworkspace = "/ci"\n'
REPO = '[repos."a/b"]\ntargets = "dgx"\n'
RULE = '[[repos."a/b".rules]]\nwhen = {fork = true}\n'


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("CREDENTIALS_DIRECTORY", raising=False)
    monkeypatch.chdir(tmp_path)

    def load(text, **options):
        path = tmp_path / "etc/config.toml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return load_config(path.relative_to(tmp_path), **options)

    return load


def test_a_list_may_be_one_item(load):
    config = load(HEAD + SLURM + 'setup = "module load cuda"\n' + REPO + 'refs = "refs/heads/main"')
    assert config.targets["dgx"].setup == ("module load cuda",)
    assert (config.repos["a/b"].targets, config.repos["a/b"].refs) == (("dgx",), ("refs/heads/main",))


def test_a_relative_path_is_a_credential_if_there_is_one_else_beside_the_config(load, tmp_path, monkeypatch):
    (tmp_path / "credentials").mkdir()
    (tmp_path / "credentials/app.pem").touch()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path / "credentials"))
    monkeypatch.setenv("HOME", "/home/ada")
    config = load('sealing_key_files = ["new.key", "~/old.key", "/keys/older.key"]\n' + HEAD)
    assert config.github.private_key_file == tmp_path / "credentials/app.pem"
    assert config.state_dir == tmp_path / "etc/state"
    assert [str(path) for path in config.sealing_key_files] == [
        f"{tmp_path}/etc/new.key",
        "/home/ada/old.key",
        "/keys/older.key",
    ]


@pytest.mark.parametrize(
    ("keys", "path"),
    [('path = "tb"', "{etc}/tb"), ('path = "tb"\nssh = "host"', "tb"), ('path = "s3://b/tb"', "s3://b/tb")],
)
def test_only_folders_on_this_host_are_made_absolute(load, tmp_path, keys, path):
    config = load(f'{HEAD}[targets.here]\nkind = "local"\nworkspace = "work"\n[destinations.tb]\n{keys}')
    assert config.targets["here"].workspace == f"{tmp_path}/etc/work"
    assert config.destinations["tb"].path == path.format(etc=tmp_path / "etc")


def test_only_targets_needs_no_github_and_keeps_what_targets_use(load):
    text = SLURM + 'registries = "ghcr.io"\n[registries."ghcr.io"]\n[storage]\nbucket = "ci"\n'
    config = load(text + '[repos."a/b"]\ntargets = "gone"\n[monitoring]\nport = 1', only_targets=True)
    assert (list(config.targets), list(config.registries), config.storage.bucket) == (
        ["dgx"],
        ["ghcr.io"],
        "ci",
    )
    assert (config.repos, config.monitoring) == ({}, None)


def test_only_targets_never_hands_out_the_live_daemons_identity(load):
    text = HEAD.replace("app_id = 1", "app_id = 77") + SLURM
    live, borrowed = load(text), load(text, only_targets=True)
    assert borrowed.instance != live.instance
    assert borrowed.state_dir != live.state_dir


def test_only_targets_still_refuses_a_misspelt_section(load):
    with pytest.raises(InputError, match="Did you mean 'targets'"):
        load(SLURM.replace("targets", "target"), only_targets=True)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "the config needs 'state_dir'"),
        (HEAD.replace("app_id = 1\n", ""), 2, "[github] needs 'app_id'"),
        (HEAD.replace("= 1", "= true"), 3, "must be a number"),
        (HEAD.replace("= 1", '= "Iv1.abc"'), 3, "github.app_id must be a valid integer"),
        (HEAD.replace('"state"', "/var/lib"), 1, "Text needs quotes"),
        (HEAD.replace('"state"', "“state”"), 1, "curly quotes"),
        (HEAD.replace('"state"', '""'), 1, "is empty"),
        (HEAD.replace('"state"', "5"), 1, "state_dir must be a path in quotes"),
        (HEAD.replace('"state"', '"~no-such-user/x"'), 1, "unknown user"),
        (HEAD + "app_id = 2", 5, "not valid TOML"),
        (HEAD + 'api-url = "x"', 5, "unknown key 'api-url' in [github]. Did you mean 'api_url'?"),
        (HEAD + 'api_url = "ghe.example.org"', 5, "starts with https://"),
        (HEAD + 'queue = "a b"', 5, "github.queue must match"),
        (HEAD + 'time_zone = "UTC"', 5, "belongs at the top"),
        ('time_zone = "Europe/Berln"\n' + HEAD, 1, "not known"),
        ('time_zone = "../etc"\n' + HEAD, 1, "not known"),
        ('storage = "bucket"\n' + HEAD, 1, "must be a section"),
        (HEAD + '[storage]\nbucket = "s3://ci"', 6, "bare name"),
        (HEAD + "[repos.acme/jax]", 5, "needs quotes"),
        (HEAD + "[repos.jax]\ntargets = []", 5, '"owner/name" or "owner/*"'),
        (HEAD + REPO, 6, "there is no [targets.dgx]"),
        (HEAD + SLURM + REPO + REPO.replace("a/b", "A/B"), 10, "given twice"),
        (HEAD + SLURM + REPO + 'secrets = ["HF"]', 10, "there is no [secrets.HF]"),
        (HEAD + SLURM + REPO + 'publish = ["tb"]', 10, "there is no [destinations.tb]"),
        (HEAD + SLURM + REPO + 's3_prefixes = ["ci"]', 10, "s3://BUCKET"),
        (HEAD + SLURM + REPO + RULE + RULE + "max_nodes = 0", 14, 'b".rules[2].max_nodes must be greater'),
        (HEAD + SLURM + REPO + RULE + RULE + 'targets = ["x"]', 14, "there is no [targets.x]"),
        (HEAD + SLURM + REPO + RULE + RULE.replace("fork", "frok"), 13, "Did you mean 'fork'?"),
        (HEAD + SLURM + REPO + RULE.replace("fork = true", "refs = []"), 11, "would never apply"),
        (HEAD + SLURM + REPO + RULE.replace("when = {fork = true}", ""), 10, "rules[1]] needs 'when'"),
        (HEAD + SLURM + REPO + RULE + "rules = []", 12, "unknown key 'rules'"),
        (HEAD + SLURM + REPO + "max_nodes = 0", 10, "greater than 0"),
        (HEAD + SLURM + REPO + "max_minutes = inf", 10, "must be a number"),
        (HEAD + SLURM + REPO + "refs = [\n  1,\n]", 10, "must be a valid string"),
        (HEAD + '[targets.dgx]\nworkspace = "/ci"', 5, "needs a 'kind'"),
        (HEAD + '[targets]\nkind = "slurm"', 6, "like [targets.dgx]"),
        (HEAD + SLURM.replace("slurm", "slrum"), 6, "Did you mean 'slurm'?"),
        (HEAD + SLURM.replace('workspace = "/ci"\n', ""), 5, "[targets.dgx] needs 'workspace'"),
        (HEAD + SLURM.replace('"/ci"', '"ci"'), 7, "absolute path"),
        (HEAD + SLURM + 'namespace = "ci"', 8, "for targets of kind kubernetes"),
        (HEAD + SLURM + "max_job = 1", 8, "Did you mean 'max_jobs'?"),
        (HEAD + SLURM + "max_jobs = -1", 8, "targets.dgx.max_jobs must be greater than 0, but is '-1'"),
        (HEAD + SLURM + 'container_runtime = "docker"', 8, "'pyxis' or 'apptainer'"),
        (HEAD + SLURM + 'ssh = "ssh://login"', 8, "[USER@]HOST[:PORT]"),
        (HEAD + SLURM + 'ssh = "login:99999"', 8, "Port out of range"),
        (HEAD + SLURM + 'ssh_key_file = "id"', 8, "no effect without 'ssh'"),
        (HEAD + SLURM + 'defaults = {"--qos" = "a"}', 8, "without its leading dashes"),
        (HEAD + SLURM + "[targets.dgx.defaults]\nqos = [1]", 9, "targets.dgx.defaults.qos must"),
        (HEAD + SLURM + 'registries = "ghcr.io"', 8, 'there is no [registries."ghcr.io"]'),
        (HEAD + '[registries.ghcr.io]\nusername = "a"', 5, '[registries."ghcr.io"]'),
        (HEAD + '[registries."ghcr.io"]\nusername = "a"', 5, "both 'username' and 'password_file'"),
        (HEAD + '[secrets.a-b]\nfile = "x"', 5, "a variable's name"),
        (HEAD + '[destinations.tb]\npath = "s3://b/x"\nssh = "host"', 7, "'ssh' has no effect"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_config_is_refused_with_its_line_and_cause(load, text, line, cause):
    with pytest.raises(InputError, match=rf"^etc/config.toml:{line}: ") as caught:
        load(text)
    assert cause in str(caught.value)


TRICKY = """\
# x = 1
a = '''
x = 2
'''
b = [  # ]
  ["x = 3]"],
]
c = \"\"\"
[t]
\"\"\"
x = 4
[ t . "u.v" ]  # [other]
'x'.y = {z = 5}
"""


@pytest.mark.parametrize(
    ("key", "line"),
    [(("x",), 11), (("t", "u.v", "gone"), 12), (("t", "u.v", "x", "y", "z"), 13), (("no",), 1)],
)
def test_a_keys_line_is_found_past_strings_and_comments(key, line):
    assert line_of(key, TRICKY) == line
