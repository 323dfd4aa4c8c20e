"""Reads config.toml into a `Config`. Every refusal gives the file, the line and the cause."""

import math
import os
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from runferry.errors import InputError
from runferry.model.common.files import read_text
from runferry.model.common.wording import quoted, suggestion
from runferry.model.config.sections import Config, DestinationConfig, LocalConfig, TargetConfig
from runferry.model.config.toml_lines import KeyPath, dotted, line_of, position
from runferry.model.config.validation import Problem, check_config

MAX_BYTES = 1024 * 1024
_FOR_TARGETS = ("targets", "storage", "registries", "destinations", "time_zone")
# Folders that are text in the model, and on this host unless the section says otherwise.
_FOLDERS_AS_TEXT: dict[type[BaseModel], str] = {LocalConfig: "workspace", DestinationConfig: "path"}
_KINDS: dict[str, type[BaseModel]] = {
    typing.get_args(section.model_fields["kind"].annotation)[0]: section
    for section in typing.get_args(typing.get_args(TargetConfig)[0])
}


def load_config(path: Path, only_targets: bool = False) -> Config:
    return parse_config(read_text(path, str(path), MAX_BYTES), path, only_targets)


def parse_config(text: str, path: Path, only_targets: bool = False) -> Config:
    """The config that this text would be at that path. Paths in the result are absolute.

    With `only_targets`, this keeps the targets, the storage and what they refer to. `state_dir` and
    `github` are then placeholders, for the caller to replace if it needs them.
    """
    data = _parse(text, path)
    folder = path.absolute().parent
    if only_targets:
        unused = Config.model_fields.keys() - _FOR_TARGETS
        data = {key: value for key, value in data.items() if key not in unused}
        data |= {"state_dir": os.devnull, "github": {"app_id": 1, "private_key_file": os.devnull}}
    try:
        config = _validate(_Preparer(folder).section(data, Config, ()))
        check_config(config)
    except Problem as problem:
        raise InputError(f"{path}:{line_of(problem.key, text)}: {problem.message}") from None
    return config


def _parse(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1]
        raise InputError(f"{path}:{error.lineno}: not valid TOML: {error.msg}.{_syntax_hint(line)}") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{path}: not valid TOML: {error}.") from None


def _syntax_hint(line: str) -> str:
    if line.startswith("```"):
        return " This is a Markdown fence: remove it."
    if re.search("[\u2018\u2019\u201c\u201d\xa0]", line):
        return " The line has curly quotes or a no-break space: use plain ones."
    if re.match(r"\s*\[[^\"']*[/:]", line):
        return ' A name with / or : needs quotes, as in [repos."acme/jax"].'
    if re.fullmatch(r"[^=]+=\s*[A-Za-z/~][^\"']*", line):
        return " Text needs quotes, and true and false are in lower case."
    return ""


class _Preparer:
    """Walks the data beside the models: refuses unknown keys, and turns short forms into full ones."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def section(self, data: Mapping[str, Any], model: type[BaseModel], key: KeyPath) -> dict[str, Any]:
        fields = model.model_fields
        for name, value in data.items():
            if name not in fields:
                raise Problem((*key, name), _unknown_key(name, value, model, key))
        values = {name: self._value(data[name], fields[name].annotation, (*key, name)) for name in data}
        folder = _FOLDERS_AS_TEXT.get(model)
        if folder and folder in data and "ssh" not in data and "://" not in str(data[folder]):
            values[folder] = str(self._path(data[folder], (*key, folder)))
        return values

    def _value(self, value: Any, annotation: Any, key: KeyPath) -> Any:
        if annotation == TargetConfig:
            annotation = _kind(value, key)
        arguments = typing.get_args(annotation)
        if type(None) in arguments:
            return self._value(value, arguments[0], key)
        if typing.get_origin(annotation) is tuple:
            items = value if isinstance(value, list) else [value]
            keys = ((*key, position(n)) if key[-1] == "rules" else key for n in range(len(items)))
            return tuple(self._value(item, arguments[0], at) for item, at in zip(items, keys, strict=True))
        if typing.get_origin(annotation) is dict and isinstance(value, dict):
            return {name: self._value(item, arguments[1], (*key, name)) for name, item in value.items()}
        if isinstance(annotation, type) and issubclass(annotation, BaseModel) and isinstance(value, dict):
            return self.section(value, annotation, key)
        return self._scalar(value, annotation, key)

    def _scalar(self, value: Any, annotation: Any, key: KeyPath) -> Any:
        if isinstance(value, str) and "\0" in value:
            raise Problem(key, f"{dotted(key)} has a NUL character.")
        is_no_number = isinstance(value, bool) or (isinstance(value, float) and not math.isfinite(value))
        if annotation in (int, float) and is_no_number:
            raise Problem(key, f"{dotted(key)} must be a number, but is {str(value).lower()}.")
        return self._path(value, key) if annotation is Path else value

    def _path(self, text: object, key: KeyPath) -> Path:
        if not isinstance(text, str):
            raise Problem(key, f"{dotted(key)} must be a path in quotes.")
        if not text.strip():
            raise Problem(key, f"{dotted(key)} is empty. Give it a path, or leave it out.")
        try:
            path = Path(text).expanduser()
        except RuntimeError:
            raise Problem(key, f"{dotted(key)} starts with the home folder of an unknown user.") from None
        credentials = os.environ.get("CREDENTIALS_DIRECTORY")
        if credentials and os.path.isfile(Path(credentials, path)):  # noqa: PTH113 (it never raises)
            return Path(credentials, path)
        return self._folder / path


def _kind(target: Any, key: KeyPath) -> type[BaseModel]:
    if not isinstance(target, dict):
        raise Problem(
            key, f"{dotted(key)} must be a section. A target starts with a line like [targets.dgx]."
        )
    kind = target.get("kind")
    if not isinstance(kind, str):
        raise Problem((*key, "kind"), f"[{dotted(key)}] needs a 'kind', one of: {', '.join(_KINDS)}.")
    if kind not in _KINDS:
        raise Problem((*key, "kind"), f"{quoted(kind)} is not a kind of target.{suggestion(kind, _KINDS)}")
    return _KINDS[kind]


def _unknown_key(name: str, value: Any, model: type[BaseModel], section: KeyPath) -> str:
    message = f"unknown key {quoted(name)}" + (f" in [{dotted(section)}]." if section else ".")
    if len(section) == 2 and isinstance(value, dict):
        whole = f'[{section[0]}."{section[1]}.{name}"]'
        return f"{message}{suggestion(name, model.model_fields)} A name with a dot needs quotes: {whole}."
    if section and name in Config.model_fields and not isinstance(value, dict):
        return f"{message} It belongs at the top of the file, before the first [section]."
    kinds = [kind for kind, other in _KINDS.items() if name in other.model_fields]
    if kinds and model in _KINDS.values():
        return f"{message} It is for targets of kind {' or '.join(kinds)}."
    return message + suggestion(name, model.model_fields)


def _validate(data: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(data)
    except ValidationError as error:
        raise _explain(error.errors()[0]) from None


def _explain(error: ErrorDetails) -> Problem:
    key: KeyPath = ()
    for part in error["loc"]:
        if isinstance(part, str) or key[-1] == "rules":
            key += (part if isinstance(part, str) else position(part),)
    if key[0] == "targets":
        key = (*key[:2], *key[3:5])  # pydantic adds the kind, and the members of a union
    if error["type"] == "missing":
        owner = f"[{dotted(key[:-1])}]" if key[:-1] else "the config"
        return Problem(key, f"{owner} needs {quoted(key[-1])}.")
    if error["type"] in ("model_type", "dict_type"):
        return Problem(key, f"{dotted(key)} must be a section, [{dotted(key)}], with keys of its own.")
    if error["type"] == "value_error":
        return Problem(key, f"{dotted(key)}: {error['ctx']['error']}.")
    cause = re.sub(r"^(Input|String) should", "must", error["msg"])
    return Problem(key, f"{dotted(key)} {cause}, but is {quoted(str(error['input']))}.")
