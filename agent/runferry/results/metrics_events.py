"""Reads single numbers from TensorBoard event files.

TensorBoard's own reader brings NumPy and gRPC into a daemon that should stay small, so the few
fields that matter are declared here and protobuf does the parsing.
"""

import struct
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

MAX_RECORD_BYTES = 16 * 2**20  # larger ones hold graphs, images or video, and are passed over
HEADER = struct.Struct("<QI")  # the data's length, and the length's checksum
FOOTER = struct.Struct("<I")  # the data's checksum

SCHEMA = """
name: "events.proto"
message_type { name: "Event"
  field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "summary" number: 5 type_name: "Summary" }
  field { name: "session_log" number: 7 type_name: "SessionLog" } }
message_type { name: "SessionLog"
  field { name: "status" number: 1 type: TYPE_INT32 } }
message_type { name: "Summary"
  field { name: "value" number: 1 type_name: "Value" label: LABEL_REPEATED } }
message_type { name: "Value"
  field { name: "tag" number: 1 type: TYPE_STRING }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT }
  field { name: "tensor" number: 8 type_name: "Tensor" } }
message_type { name: "Tensor"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "tensor_content" number: 4 type: TYPE_BYTES }
  field { name: "float_val" number: 5 type: TYPE_FLOAT label: LABEL_REPEATED }
  field { name: "double_val" number: 6 type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { name: "int_val" number: 7 type: TYPE_INT32 label: LABEL_REPEATED }
  field { name: "int64_val" number: 10 type: TYPE_INT64 label: LABEL_REPEATED }
  field { name: "half_val" number: 13 type: TYPE_INT32 label: LABEL_REPEATED } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(SCHEMA, descriptor_pb2.FileDescriptorProto()))
Event: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Event"))

SESSION_START = 1
BFLOAT16 = 14
STRUCT_FORMATS = {1: "<f", 2: "<d", 3: "<i", 9: "<q", 19: "<e", BFLOAT16: "<f"}  # by TensorFlow's DataType


class Logged(NamedTuple):
    """One event, with only the numbers that were asked for."""

    time: float
    step: int
    is_restart: bool  # the writer says that it starts again from this step, as with PyTorch's `purge_step`
    numbers: list[tuple[str, float]]  # by tag


def read_events(file: BinaryIO, tags: Collection[str]) -> Iterator[Logged]:
    """Raises EOFError where the file is cut, and ValueError where it is damaged."""
    for record in _records(file):
        try:
            event = Event.FromString(record)
        except DecodeError:
            raise ValueError("it holds a record that is no TensorBoard event") from None
        numbers = [(value.tag, _number(value)) for value in event.summary.value if value.tag in tags]
        yield Logged(event.wall_time, event.step, event.session_log.status == SESSION_START, numbers)


def _records(file: BinaryIO) -> Iterator[bytes]:
    while header := file.read(HEADER.size):
        if len(header) < HEADER.size:
            raise EOFError
        length, checksum = HEADER.unpack(header)
        _verify(header[:8], checksum, file)
        if length > MAX_RECORD_BYTES:
            file.seek(min(length, 2**40) + FOOTER.size, 1)
            continue
        data, footer = file.read(length), file.read(FOOTER.size)
        if len(footer) < FOOTER.size:
            raise EOFError
        _verify(data, FOOTER.unpack(footer)[0], file)
        yield data


def _verify(data: bytes, expected: int, file: BinaryIO) -> None:
    crc = google_crc32c.value(data)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    if masked != expected:
        how = " by the masking of a secret that the job logged" if b"***" in data else ", or no event file"
        raise ValueError(f"it is damaged{how} (wrong checksum before byte {file.tell()})")


def _number(value: Any) -> float:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    listed = [*tensor.float_val, *tensor.double_val, *tensor.int_val, *tensor.int64_val]
    if len(listed) == 1:
        return float(listed[0])
    try:
        content = tensor.tensor_content or struct.pack("<H", *tensor.half_val)
        if tensor.dtype == BFLOAT16:
            content = b"\0\0" + content  # the upper half of a float32
        return float(struct.unpack(STRUCT_FORMATS[tensor.dtype], content)[0])
    except (KeyError, struct.error):
        raise ValueError(f"its tag {value.tag!r} is not a single number") from None
