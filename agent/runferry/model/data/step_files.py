"""What a job wrote to $GITHUB_OUTPUT and $GITHUB_STEP_SUMMARY, in Actions' formats, with no secret left in it."""

from collections.abc import Callable, Iterator, Sequence

from runferry.model.common.base import Value
from runferry.model.common.wording import quoted

MAX_OUTPUT_BYTES = 64 << 10
MAX_SUMMARY_BYTES = 16 << 10
READ_BYTES = MAX_OUTPUT_BYTES + 1  # of each file, which is enough to tell that it is past its limit
VARIABLES = ("GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")


class StepFiles(Value):
    """The content of one attempt's two files."""

    outputs: dict[str, str] = {}
    refused: tuple[str, ...] = ()  # the names of outputs that held a secret
    summary: str = ""  # Markdown, which is not yet safe to show
    is_summary_cut: bool = False
    problem: str | None = None  # why the outputs cannot be read, which fails the job as it does in Actions


def parse_step_files(output: bytes, summary: bytes, mask: Callable[[str], str]) -> StepFiles:
    """Takes the first READ_BYTES of each file."""
    values, problem = {}, None
    try:
        values = dict(_entries(_output_text(output), mask))
    except ValueError as error:
        problem = f"GITHUB_OUTPUT {error}"
    safe = {name: value for name, value in values.items() if (mask(name), mask(value)) == (name, value)}
    is_partial = len(summary) >= READ_BYTES
    whole_lines = summary.rpartition(b"\n")[0] if is_partial else summary  # the cut may have split a secret
    text, is_cut = _within_limit(mask(whole_lines.decode("utf-8-sig", errors="replace")))
    return StepFiles(
        outputs=safe,
        refused=tuple(mask(name) for name in values if name not in safe),
        summary=text,
        is_summary_cut=is_cut or is_partial,
        problem=problem,
    )


def combine(nodes: Sequence[StepFiles]) -> StepFiles:
    """For nodes that share no file system: the result is as if they had written to one file in turn."""
    refused = tuple(dict.fromkeys(name for node in nodes for name in node.refused))
    outputs = {name: value for node in nodes for name, value in node.outputs.items() if name not in refused}
    problem = next((node.problem for node in nodes if node.problem), None)
    if sum(len(f"{name}={value}".encode()) for name, value in outputs.items()) > MAX_OUTPUT_BYTES:
        outputs, problem = {}, f"GITHUB_OUTPUT is past the limit of {MAX_OUTPUT_BYTES >> 10} KiB"
    summary, is_cut = _within_limit("\n".join(node.summary for node in nodes if node.summary))
    return StepFiles(
        outputs=outputs,
        refused=refused,
        summary=summary,
        is_summary_cut=is_cut or any(node.is_summary_cut for node in nodes),
        problem=problem,
    )


def _within_limit(summary: str) -> tuple[str, bool]:
    data = summary.encode()
    return data[:MAX_SUMMARY_BYTES].decode(errors="ignore").rstrip(), len(data) > MAX_SUMMARY_BYTES


def _output_text(data: bytes) -> str:
    if len(data) > MAX_OUTPUT_BYTES:
        raise ValueError(
            f"is past the limit of {MAX_OUTPUT_BYTES >> 10} KiB. Pass large values as artifacts, with 'download'"
        )
    try:
        return data.replace(b"\0", b"\xff").decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise ValueError("must be UTF-8 text without a NUL character") from None


def _entries(text: str, mask: Callable[[str], str]) -> Iterator[tuple[str, str]]:
    """Each `NAME=value` line, and each block from `NAME<<DELIMITER` to a line with only that delimiter."""
    lines = enumerate(text.split("\n"), start=1)
    for number, line in lines:
        name, equals, value = line.partition("=")
        if "<<" in name:
            name, _, delimiter = line.partition("<<")
            block = []
            for _, inner in lines:
                if inner == delimiter:
                    break
                block.append(inner)
            else:
                raise ValueError(f"lacks the line that ends the block in line {number}, {quoted(mask(line))}")
            is_valid, value = bool(name and delimiter), "\n".join(block)
        else:
            is_valid = bool(name and equals)
        if is_valid:
            yield name, value
        elif line.strip():
            raise ValueError(
                f"has neither NAME=value nor NAME<<DELIMITER in line {number}, {quoted(mask(line))}"
            )
