"""What a manifest becomes: kubectl's meaning, the run file's edits, and runferry's own additions."""

import base64
import json

import pytest
import yaml

from runferry.errors import InputError
from runferry.targets.interface import Launch, Login
from runferry.targets.kubernetes import kind
from runferry.targets.kubernetes.objects import MARK, QUEUE, containers_of, dig, each
from runferry.targets.kubernetes.rendering import manifest
from runferry.targets.kubernetes.rendering.render import render
from runferry.targets.kubernetes.workloads import deadline_of, is_suspended, run_seconds_of, templates_of
from tests.support.kubernetes import (
    IMAGE,
    config_of,
    container,
    custom_workloads,
    indexed,
    item,
    job,
    spec_of,
    template,
)

THE_MARK = "rf-0123abcd-a-1"
JOB = """\
apiVersion: batch/v1
kind: Job
metadata: {name: test}
spec:
  template:
    spec:
      containers:
        - name: main
          image: busybox
"""
GPUS = {"resources": {"limits": {"nvidia.com/gpu": 8}}}
ALL_KINDS = {
    "Job": job("true"),
    "Pod": item("Pod", **template(container("true"))),
    **custom_workloads(template(container("true"))),
}


def rendered(manifest, settings=None, **keys):
    return render(config_of(**settings or {}), Launch("request", spec_of(manifest, **keys), THE_MARK))


def main_of(bundle):
    return templates_of(bundle.workload)[0]["spec"]["containers"][0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("0644", 420), ("0o644", 420), ("0x10", 16), ("1_000", 1000), ("-5", -5), ("0.5", 0.5), ("1e3", 1000),
        ("yes", True), ("Off", False), ("n", False), ("'yes'", "yes"), ('"0644"', "0644"), ("None", "None"),
        ("2026-12-25", "2026-12-25"), ("12:30", "12:30"), ("1.2.3", "1.2.3"), ("1e999", "1e999"), ("16Gi", "16Gi"),
    ],
)  # fmt: skip
def test_a_scalar_means_what_it_means_to_kubectl(text, value):
    found = main_of(rendered(f"{JOB}          probe: {text}\n"))["probe"]
    assert (found, type(found)) == (value, type(value))


def test_empty_documents_lists_anchors_and_nulls():
    text = f"""---\n# nothing\n---\n{JOB}          env:\n---
apiVersion: v1
kind: List
items:
  - &first {{apiVersion: v1, kind: ConfigMap, metadata: {{name: one}}, data: {{env: x, spec: y.sh}}}}
  - {{<<: *first, metadata: {{generateName: two-}}}}
---"""
    one, two = rendered(text).companions
    assert one["data"] == two["data"] == {"env": "x", "spec": "y.sh"}
    assert two["metadata"]["name"].startswith("two-")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("N", "2"),
        ("N-N.N/N", "2-2.2/2"),
        ("N_GPU NN _N N1 N", "8 NN _N N1 2"),
        ("$N ${N} $(N) N", "$N ${N} $(2) 2"),
        ("LOOP", "N ${{ vars.IMAGE }}"),
        ("${{ job.name }} N {{ .Go }}", "a 2 {{ .Go }}"),
        ("EVIL", '"}]\nhostPID: true'),
    ],
)
def test_replace_takes_whole_words_once(text, expected):
    words = {"N": 2, "N_GPU": 8, "LOOP": {"file": "loop.sh"}, "EVIL": '"}]\nhostPID: true'}
    main = container("true", args=[text, *words])
    bundle = rendered([job(template(main))], replace=words, files={"loop.sh": "N ${{ vars.IMAGE }}"})
    assert main_of(bundle)["args"][0].replace("$$", "$") == expected  # as the kubelet reads it


def test_what_is_put_in_is_a_number_only_where_one_is_wanted():
    main = container("N", env=[{"name": "A", "value": "N"}], ports=[{"containerPort": "N"}], tty="YES")
    volume = {"name": "v", "downwardAPI": {"defaultMode": "MODE"}}
    workload = job(template(main, volumes=[volume]), parallelism="N", completions="${{ matrix.n }}")
    workload["metadata"]["labels"] = {"replicas": "N"}
    edits = {
        "Job.spec.backoffLimit": "${{ matrix.n }}",
        "Job.spec.template.spec.containers[0].args": [5, True],
    }
    bundle = rendered([workload], replace={"N": 2, "YES": True, "MODE": "0755"}, matrix={"n": [3]}, set=edits)
    spec, main = bundle.workload["spec"], main_of(bundle)
    assert (spec["parallelism"], spec["completions"], spec["backoffLimit"]) == (2, 3, 3)
    assert (main["command"][2], main["env"][-1]["value"], main["args"]) == ("2", "2", ["5", "true"])
    assert (main["ports"], main["tty"]) == ([{"containerPort": 2}], True)
    assert spec["template"]["spec"]["volumes"][0]["downwardAPI"]["defaultMode"] == 0o755
    assert bundle.workload["metadata"]["labels"]["replicas"] == "2"


def test_set_by_object_and_path():
    pod = template(container("a", "one"), container("b", "two"))
    maps = [item("ConfigMap", name, data={"k": "v"}) for name in ("first", "second")]
    edits = {
        "ConfigMap/second.metadata.name": "renamed",
        'ConfigMap/second.data["a.b"]': 1,
        "ConfigMap.data.k": "${{ job.name }}",
        "Job.spec.template.spec.containers[*].image": "new",
        "Job.spec.template.spec.containers[1].command[2]": "c",
        "Job.spec.template.spec.nodeSelector": {"gpus": 8},
        "Job.spec.template.spec.terminationGracePeriodSeconds": None,
    }
    bundle = rendered([*maps, job(pod)], set=edits)
    assert {each["metadata"]["name"]: each["data"] for each in bundle.companions} == {
        "first": {"k": "a"},
        "renamed": {"k": "a", "a.b": "1"},
    }
    spec = bundle.workload["spec"]["template"]["spec"]
    assert [(each["image"], each["command"][2]) for each in spec["containers"]] == [
        ("new", "a"),
        ("new", "c"),
    ]
    assert spec["nodeSelector"] == {"gpus": "8"}
    assert "terminationGracePeriodSeconds" not in spec


@pytest.mark.parametrize(
    ("manifest", "keys", "message"),
    [
        (JOB, {"replace": {"IMAGE": "x"}}, "`replace` word 'IMAGE' matches nothing"),
        (JOB, {"replace": {"containers": "x"}}, "matches nothing in the values"),
        (JOB, {"set": {"Service.metadata.name": "x"}}, "has no such object"),
        (JOB, {"set": {"Job.spec.templat.spec": "x"}}, "Did you mean 'template'"),
        (JOB, {"set": {"Job.spec.template.spec.containers[1].image": "x"}}, "no item [1]"),
        (JOB, {"set": {"Job.metadata.name[*]": "x"}}, "no items at [*]"),
        (JOB, {"set": {"Job": "x"}}, "does not read Kind[/name]"),
        (
            JOB,
            {"set": {"Job.spec.parallelism": "many"}},
            "m.yml:1: Job.spec.parallelism must be a whole number",
        ),
        (JOB, {"set": {"Job.spec.parallelism": -1}}, "must be a whole number"),
        (JOB, {"set": {"Job.spec.template.spec.containers": "x"}}, "containers must be a list of mappings"),
        (JOB, {"set": {"Job.spec": None}}, "has no pod template"),
        (JOB, {"main_container": "other"}, "there are only main"),
        (JOB.replace("name: test", "name: PLACEHOLDER"), {}, "'PLACEHOLDER' cannot name a Job"),
        (JOB.replace("name: test", "name: ../secrets/x"), {}, "cannot name a Job"),
        (JOB.replace("name: test", "name: rf-0123abcd-b-1"), {}, "kept for runferry's own"),
        (JOB.replace("kind: Job", "kind: Deployment"), {}, "kind 'Deployment' is not one of Job, Pod"),
        (JOB.replace("batch/v1", "batch.volcano.sh/v1alpha1"), {}, "needs apiVersion batch/v1"),
        (JOB + "---\n" + JOB, {}, "has Job/test twice"),
        ([job("true"), job("true", "second")], {}, "exactly one workload"),
        ("# nothing\n", {}, "this one has 0"),
        ("- a list\n", {}, "m.yml:1: a Kubernetes object must be a mapping"),
        (JOB + "          args:\n            - |\nSCRIPT\n          env: []\n", {}, "not valid YAML"),
        (None, {"script": "a.sub", "files": {"a.sub": "#!/bin/sh\n"}}, "`script` is an sbatch file"),
        (None, {"run": "true", "kubernetes": {"restartPolicy": "Always"}}, "may not set `restartPolicy`"),
        (None, {"run": "true", "kubernetes": {"containers": None}}, "no pod template with containers"),
    ],
)
def test_refusal(manifest, keys, message):
    with pytest.raises(InputError) as caught:
        rendered(manifest, **keys)
    assert str(caught.value).startswith("ci/run.yml:1: ")
    assert message in str(caught.value)


def _variants(value):
    """The value with each part in turn replaced by something of the wrong type."""
    yield from (None, 7, "text", ["text"], {"key": ["text"]}, [{"name": {}}])
    if isinstance(value, dict):
        yield from (value | {key: variant} for key, part in value.items() for variant in _variants(part))
    elif isinstance(value, list):
        yield from ([variant] for variant in _variants(value[0]))


def test_a_part_of_the_wrong_type_is_never_a_crash(monkeypatch):
    main = container("true", env=[{"name": "A"}], securityContext={"capabilities": {"add": ["X"]}}, **GPUS)
    volumes = [{"name": "v", "projected": {"sources": [{"secret": {"name": "s"}}]}}]
    pod = template(main, volumes=volumes, imagePullSecrets=[{"name": "s"}], serviceAccountName="a")
    pod["metadata"] = {"labels": {"a": "b"}, "annotations": {"a": "b"}}
    workloads = [indexed(pod), *custom_workloads(template(container("true"))).values()]
    workloads[0]["metadata"]["labels"] = {QUEUE: "q"}
    companions = [item("Service", "s", spec={"selector": {"a": "b"}}), item("Secret", "s", type="x", data={})]
    config = config_of(
        queue="main", allow=["capability:*", "secret:*", "service-account:*"], registries=["r"]
    )
    spec = spec_of(JOB)
    tables = manifest.read_documents(JOB + "---\n" + JOB, "m.yml")
    monkeypatch.setattr(manifest, "read_documents", lambda *_: tables)  # parsing each would take seconds
    cases = [(variant, companions[0]) for workload in workloads for variant in _variants(workload)]
    cases += [(workloads[0], variant) for companion in companions for variant in _variants(companion)]
    refused = 0
    for case in (case for case in cases if all(isinstance(part, dict) for part in case)):
        for call in (
            lambda: kind.inspect(config, spec),
            lambda: render(config, Launch("", spec, THE_MARK, None, {"S": "s"}, [Login("r", "u", "p")])),
        ):
            parts = iter(json.loads(json.dumps(case)))
            monkeypatch.setattr(manifest, "to_data", lambda *_, parts=parts: next(parts))
            try:
                call()
            except InputError:
                refused += 1
    assert 0 < refused < 2 * len(cases)


def test_long_names_are_shortened_everywhere_and_stay_apart():
    def objects(name):
        workload = indexed(
            template(container(f"ping {name}-0.{name}-svc"), subdomain=f"{name}-svc"), name=name
        )
        workload["metadata"]["labels"] = {"run": f"{name}-label"}
        return [item("Service", f"{name}-svc", spec={"selector": {"job-name": name}}), workload]

    first, second = (rendered(objects("n" * 61 + end)) for end in "ab")
    [service], workload = first.companions, first.workload
    name, service_name = workload["metadata"]["name"], service["metadata"]["name"]
    assert (
        len({name, service_name, workload["metadata"]["labels"]["run"], second.workload["metadata"]["name"]})
        == 4
    )
    assert max(map(len, (name, service_name, workload["metadata"]["labels"]["run"]))) <= 52
    assert service["spec"]["selector"] == {"job-name": name, MARK: THE_MARK}
    assert main_of(first)["command"][2] == f"ping {name}-0.{service_name}"
    assert f"became {name}." in " ".join(first.notes)


@pytest.mark.parametrize("workload", ALL_KINDS.values(), ids=ALL_KINDS)
def test_every_kind_gets_marks_a_deadline_and_the_queue(workload):
    workload = workload | {"metadata": {"name": "test", "namespace": "other", "labels": {QUEUE: "fast"}}}
    bundle = rendered([workload], {"queue": "ci"}, timeout_minutes=1.5)
    assert (dig(bundle.workload, "metadata.namespace"), dig(bundle.workload, "metadata.labels")[QUEUE]) == (
        "ci",
        "ci",
    )
    assert [note.partition(" is ")[2] for note in bundle.notes] == [
        "in namespace ci, not other.",
        "in queue ci, not fast.",
    ]
    assert (is_suspended(bundle.workload), run_seconds_of(bundle.workload)) == (True, 90)
    assert deadline_of(bundle.workload) == 90 + 900 + 300 + 1800  # with time to be scheduled and to pull
    assert ('"backoffLimit": 0' in json.dumps(bundle.workload)) == (workload["kind"] != "Pod")
    for pod in templates_of(bundle.workload):
        assert (pod["metadata"]["labels"][MARK], pod["spec"]["automountServiceAccountToken"]) == (
            THE_MARK,
            False,
        )


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, (0, 21600)),
        ({"backoffLimit": 2, "activeDeadlineSeconds": 60}, (2, 60)),
        ({"backoffLimitPerIndex": 0}, (None, 21600)),
    ],
)
def test_a_manifests_own_limits_are_kept(own, expected):
    workload = rendered([job("true", **own)]).workload
    assert (workload["spec"].get("backoffLimit"), run_seconds_of(workload)) == expected
    assert deadline_of(workload) == own.get("activeDeadlineSeconds", 24600)


def test_a_pod_cannot_put_off_its_end():
    bundle = rendered([job(template(container("true"), terminationGracePeriodSeconds=10**9))])
    assert templates_of(bundle.workload)[0]["spec"]["terminationGracePeriodSeconds"] == 600


def test_secrets_and_logins_are_only_in_secrets_and_never_in_the_preview():
    pod = template(container("true"), imagePullSecrets=[{"name": "PLACEHOLDER"}])
    spec = spec_of(
        [job(pod)], secrets=["TOKEN"], credentials={"username": "me", "password-secret": "PASSWORD"}
    )
    launch = Launch(
        "request", spec, THE_MARK, None, {"TOKEN": "tok-3n"}, [Login("ghcr.io", "me", "pass-w0rd")]
    )
    bundle = render(config_of(), launch)
    variables, pull = bundle.companions
    assert base64.b64decode(variables["data"]["TOKEN"]) == b"tok-3n"
    auth = json.loads(base64.b64decode(pull["data"][".dockerconfigjson"]))["auths"]["ghcr.io"]["auth"]
    assert base64.b64decode(auth) == b"me:pass-w0rd"
    assert templates_of(bundle.workload)[0]["spec"]["imagePullSecrets"] == [
        {"name": pull["metadata"]["name"]}
    ]
    shown = kind.preview(config_of(), launch) + json.dumps(bundle.workload)
    assert not any(
        text in shown for text in ("tok-3n", "pass-w0rd", *variables["data"].values(), *pull["data"].values())
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"manifest": [job(template(container("a\n  b\n", args=["yes", "0644", "1e3", "y", ""])))]},
        {"run": "true\n"},
    ],
)
def test_the_preview_is_what_would_be_sent(keys):
    launch = Launch("request", spec_of(**keys), THE_MARK)
    assert list(yaml.safe_load_all(kind.preview(config_of(), launch))) == render(config_of(), launch).objects


@pytest.mark.parametrize(
    ("keys", "nodes", "gpus"),
    [
        ({"run": "true", "nodes": 4, "gpus_per_node": 8}, 4, 32),
        ({"run": "true", "kubernetes": {"containers": [{"name": "job", **GPUS}]}}, 1, 8),
        ({"manifest": [indexed(template(container("a", **GPUS), container("b", "b", **GPUS)), 3)]}, 3, 48),
        (
            {
                "manifest": [
                    job(template(container("a", **GPUS), initContainers=[container("b", "b", **GPUS)]))
                ]
            },
            1,
            8,
        ),
        ({"manifest": [job(template(container("a"), initContainers=[container("b", "b", **GPUS)]))]}, 1, 8),
        ({"manifest": [job(template(container("a", resources={"requests": {"amd.com/gpu": "2"}})))]}, 1, 2),
        (
            {"manifest": [job(template(container("a", resources={"limits": {"nvidia.com/gpu": "8000m"}})))]},
            1,
            None,
        ),
        ({"manifest": [custom_workloads(template(container("a", **GPUS)))["JobSet"]]}, 6, 48),
        ({"manifest": [custom_workloads(template(container("a", **GPUS)))["MPIJob"]]}, 3, 24),
    ],
)
def test_demand(keys, nodes, gpus):
    demand = kind.inspect(config_of(), spec_of(**keys))
    assert (demand.nodes, demand.gpus, demand.minutes, demand.images) == (nodes, gpus, 360, (IMAGE,))
    assert bool(demand.uncountable) == (gpus is None)


def test_demand_names_every_image_with_the_main_one_first():
    pod = template(container("a", image="main"), initContainers=[container("b", "b", image="init")])
    pod["spec"]["volumes"] = [{"name": "v", "image": {"reference": "data"}}]
    assert kind.inspect(config_of(helper_image="init"), spec_of([job(pod)])).images == (
        "main",
        "init",
        "data",
    )
    assert kind.inspect(config_of(helper_image="helper"), spec_of(run="true", image="main")).images == (
        "main",
    )


@pytest.mark.parametrize("name", ["MPIJob", "PyTorchJob"])
@pytest.mark.parametrize("own", [{}, {"cleanPodPolicy": "None"}, {"cleanPodPolicy": "All"}])
def test_an_operator_ends_its_workers_and_keeps_finished_pods(name, own):
    workload = ALL_KINDS[name] | {"spec": ALL_KINDS[name]["spec"] | {"runPolicy": own}}
    assert dig(rendered([workload]).workload, "spec.runPolicy.cleanPodPolicy") == "Running"


def test_a_jobsets_jobs_stay_since_it_would_run_a_missing_one_again():
    edit = {"JobSet.spec.replicatedJobs[0].template.spec.ttlSecondsAfterFinished": 0}
    [group] = rendered([ALL_KINDS["JobSet"]], set=edit).workload["spec"]["replicatedJobs"]
    assert "ttlSecondsAfterFinished" not in group["template"]["spec"]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("Job", "completions"),
        ("Job", "parallelism"),
        ("JobSet", "replicatedJobs[0].replicas"),
        ("JobSet", "replicatedJobs[0].template.spec.completions"),
    ],
)
def test_a_workload_that_would_run_nothing_is_refused(name, path):
    with pytest.raises(InputError, match=f"{name}/test would run no pod"):
        rendered([ALL_KINDS[name]], set={f"{name}.spec.{path}": 0})


def test_a_long_label_is_shortened_only_where_it_is_a_label():
    digest = "f" * 64
    chosen = {"matchLabels": {"build": digest}, "matchExpressions": [{"key": "build", "values": [digest]}]}
    pod = template(
        container(f"echo {digest}", image=f"jax@sha256:{digest}"),
        topologySpreadConstraints=[{"labelSelector": chosen}],
    )
    service = item("Service", spec={"selector": {"build": digest}})
    bundle = rendered([service, job(pod | {"metadata": {"labels": {"build": digest}}})])
    assert main_of(bundle)["image"].endswith(digest)
    assert main_of(bundle)["command"][2].endswith(digest)
    short = templates_of(bundle.workload)[0]["metadata"]["labels"]["build"]
    assert json.dumps(bundle.objects).count(short) == 4


@pytest.mark.parametrize(
    ("name", "tail"), [("JobSet", "-slice-1-2-x7k2p"), ("MPIJob", "-launcher"), ("PyTorchJob", "-worker-1")]
)
@pytest.mark.parametrize("excess", [0, 1, 30])
def test_a_name_leaves_room_for_what_its_controller_appends(name, tail, excess):
    given = "n" * (63 - len(tail) + excess)
    sent = rendered([ALL_KINDS[name]], set={f"{name}.metadata.name": given}).workload["metadata"]["name"]
    assert len(sent + tail) <= 63
    assert (sent == given) == (not excess)


def test_a_pod_that_asks_only_for_gpus_fits_a_queue_that_covers_only_gpus():
    spec = spec_of(run="true", gpus_per_node=8, artifacts="out")
    [pod] = templates_of(render(config_of(), Launch("request", spec, "rf-0123abcd-a-1")).workload)
    assert len(containers := containers_of(pod)) == 3
    assert {name for amounts in each(containers, "*.resources.*") for name in amounts} == {"nvidia.com/gpu"}


def test_the_kubelet_expands_what_the_manifest_says_and_nothing_that_was_put_in():
    own = JOB + '          args: ["$(RANK) WORD", "-"]\n          workingDir: WORD\n'
    own += '          env: [{name: A, value: "${{ job.name }}$$"}]\n'
    text, escaped = "$$5 $(TOKEN)", "$$$$5 $$(TOKEN)"
    edits = {"Job.spec.template.spec.containers[0].args[1]": text}
    patch = {"containers": [{"name": "main", "command": [text]}]}
    main = main_of(rendered(own, name=text, replace={"WORD": text}, set=edits, kubernetes=patch))

    assert (main["args"], main["command"]) == ([f"$(RANK) {escaped}", escaped], [escaped])
    assert {"name": "A", "value": f"{escaped}$$"} in main["env"]
    assert main["workingDir"] == text
