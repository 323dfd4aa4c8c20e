"""Where Kubernetes targets keep files in the state folder. An attempt's folders are named by its mark."""

from pathlib import Path

_TARGETS, _WORKSPACES = "kubernetes", "workspaces"


def target_folder(state_dir: Path, target: str) -> Path:
    """Each attempt has a folder in it for its fetched files."""
    return state_dir / _TARGETS / target


def workspace_folder(of_target: Path, mark: str) -> Path:
    return of_target / _WORKSPACES / mark


def attempt_folders(of_target: Path, instance: str) -> list[Path]:
    """Those for fetched files and those for workspaces. Blocks."""
    # Not `**`, which fails if a job's folder goes while it is walked.
    return [*of_target.glob(f"rf-{instance}-*"), *of_target.glob(f"{_WORKSPACES}/rf-{instance}-*")]


def all_workspace_folders(state_dir: Path) -> list[Path]:
    """Of all targets, also those that the config no longer has. Blocks."""
    return list(state_dir.glob(f"{_TARGETS}/*/{_WORKSPACES}/rf-*"))
