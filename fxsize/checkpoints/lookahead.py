"""Counts a long pickle's instructions ahead of carrying them out, which takes some twenty times as long."""

import functools
import pickletools
import re
from typing import BinaryIO

_RUN = 256
_CHUNK_BYTES = 1 << 20  # far more than a run takes


def count_ahead(file: BinaryIO, most: int) -> tuple[int, int]:
    """At least how many instructions follow, and the position up to which it looked. `file` stays where it is.

    It stops past `most`, and short of the pickle's end or of a long string.
    """
    start = position = file.tell()
    count = 0
    while count <= most:
        chunk, end = file.read(_CHUNK_BYTES), 0
        while run := _run_pattern().match(chunk, end):
            count, end = count + _RUN, run.end()
        if not end:
            break
        position = file.seek(position + end)
    file.seek(start)
    return count, position


@functools.cache
def _run_pattern() -> re.Pattern[bytes]:
    def sized(width: int) -> bytes:
        lengths = (re.escape(length.to_bytes(width, "little")) + b".{%d}" % length for length in range(256))
        return b"(?:%s)" % b"|".join(lengths)

    arguments = {size: b".{%d}" % size for size in (0, 1, 2, 4, 8)}
    arguments |= {pickletools.TAKEN_FROM_ARGUMENT1: sized(1), pickletools.TAKEN_FROM_ARGUMENT4U: sized(4)}
    instructions = []
    for size, argument in arguments.items():
        codes = (op.code for op in pickletools.opcodes if (op.arg.n if op.arg else 0) == size and op.name != "STOP")
        instructions.append(b"[%s]%s" % (re.escape("".join(codes).encode("latin-1")), argument))
    return re.compile(b"(?:%s){%d}" % (b"|".join(instructions), _RUN), re.DOTALL)
