"""A command in a pod whose input fails."""

import asyncio

import pytest

from runferry.event_loop import read_chunks
from runferry.targets.kubernetes.files.pod_exec import _exchange


class WaitingCommand:
    """A socket whose far end says nothing until it has all its input."""

    async def __aiter__(self):
        yield await asyncio.Future()


async def test_input_that_cannot_be_read_ends_the_call_with_its_cause(tmp_path):
    with pytest.raises(FileNotFoundError):
        await asyncio.wait_for(_exchange(WaitingCommand(), read_chunks(tmp_path / "gone"), None), 60)
