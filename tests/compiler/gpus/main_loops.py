"""Figures of an AMD kernel's main loop, read from its machine code."""

import re
from collections import deque
from dataclasses import dataclass

_MATRIX = re.compile(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)")
_GLOBAL_LOAD = re.compile(r"(?:global|buffer|flat)_load_")
_WAIT = re.compile(
    r"s_waitcnt .*vmcnt\((\d+)\)|s_wait_loadcnt (\w+)$|s_wait_loadcnt_dscnt (?P<both>\w+)$"
)


@dataclass(frozen=True)
class MainLoop:
    """Counts for one wave and one trip. Bytes are those of one lane."""

    matrix_instructions: int
    flops: int
    other_vector_instructions: int
    lds_bytes: int
    global_bytes: int
    global_waits: int
    barriers: int
    load_cover: int
    """The fewest matrix instructions that lie between a global load and the wait for it."""


def main_loop(listing):
    """The shortest of the loops that have the most matrix instructions, or None if none has any.

    `listing` is a kernel's instructions by their addresses.
    """
    loops = []
    for address, text in listing.items():
        if branch := re.fullmatch(r"s_c?branch\w* (\d+)", text):
            # The operand counts words from the next instruction, as a signed 16-bit number.
            start = address + 4 + 4 * ((int(branch[1]) ^ 0x8000) - 0x8000)
            loops.append([each for at, each in listing.items() if start <= at <= address])
    body = max(loops, key=lambda loop: (_count(_MATRIX, loop), -len(loop)), default=[])
    shapes = [found for each in body if (found := _MATRIX.match(each))]
    if not shapes:
        return None
    return MainLoop(
        matrix_instructions=len(shapes),
        flops=sum(2 * int(m) * int(n) * int(k) for m, n, k in (x.groups() for x in shapes)),
        other_vector_instructions=_count("v_", body) - len(shapes),
        lds_bytes=sum(_bytes(x) for x in body if re.match("ds_(read|write|load|store)", x)),
        global_bytes=sum(_bytes(each) for each in body if _GLOBAL_LOAD.match(each)),
        global_waits=_count(_WAIT, body),
        barriers=_count(r"s_barrier$|s_barrier_wait", body),
        load_cover=_load_cover(body),
    )


def _count(pattern, instructions):
    return sum(bool(re.match(pattern, each)) for each in instructions)


def _bytes(instruction):
    name = instruction.split()[0]
    if words := re.search(r"dword(?:x(\d))?", name):
        return 4 * int(words[1] or 1)
    bits = re.search(r"_[biu](\d+)", name)
    size = int(bits[1]) // 8 if bits else 2 if "short" in name else 1
    return size * (2 if re.search("read2|write2|2addr", name) else 1)


def _load_cover(body):
    """Loads return in order, and a wait lets the newest few stay in flight."""
    in_flight, executed, covers = deque(), 0, []
    for instruction in body * 3:
        if _MATRIX.match(instruction):
            executed += 1
        elif _GLOBAL_LOAD.match(instruction):
            in_flight.append(executed)
        elif wait := _WAIT.match(instruction):
            allowed = int(wait[wait.lastindex], 0) >> (8 if wait["both"] else 0)
            while len(in_flight) > allowed:
                covers.append(executed - in_flight.popleft())
    return min(covers, default=executed)
