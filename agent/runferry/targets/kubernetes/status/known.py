"""What has been seen of each attempt. An object's last state stays after the cluster has deleted it."""

from dataclasses import dataclass, field

from runferry.targets.kubernetes.objects import WORKLOAD, Object, is_deleting, is_finished, labels_of, uid_of


def version_of(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])


def _supersedes(pod: Object, known: Object) -> bool:
    """How a pod finished stands, whoever deletes it later."""
    return version_of(pod) >= version_of(known) and not (is_finished(known) and is_deleting(pod))


@dataclass
class KnownObjects:
    """The last known state of one attempt's workload and pods."""

    workload: Object | None = None  # as it was before its deletion began: what follows that is no verdict
    deleted: bool = False
    pods: dict[str, Object] = field(default_factory=dict)  # by uid, those that are gone too
    gone: set[str] = field(default_factory=set)
    emptied: set[str] = field(default_factory=set)  # pods whose files helper has nothing left to give
    released: bool = False  # nobody asks about it any more

    @property
    def present_pods(self) -> list[Object]:
        return [pod for uid, pod in self.pods.items() if uid not in self.gone]

    @property
    def active_pods(self) -> list[Object]:
        return [pod for pod in self.present_pods if not is_finished(pod)]

    def note(self, item: Object, gone: bool = False) -> None:
        """Lists and watches overtake each other, so an older state never replaces a newer one."""
        uid = uid_of(item)
        if item["kind"] == "Pod":
            if uid not in self.pods or _supersedes(item, self.pods[uid]):
                self.pods[uid] = item
            if gone:
                self.gone.add(uid)
        if WORKLOAD not in labels_of(item):
            return
        self.deleted |= gone or is_deleting(item)
        if not is_deleting(item) and (not self.workload or version_of(item) >= version_of(self.workload)):
            self.workload = item

    def note_absent(self, kind: str, present: set[str], version: int) -> None:
        """Take in what a full list of one kind, at this version, did not hold."""
        for item in [*self.pods.values(), *([self.workload] if self.workload else [])]:
            if item["kind"] == kind and uid_of(item) not in present and version_of(item) <= version:
                self.note(item, gone=True)
