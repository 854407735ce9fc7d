"""Figures of an AMD kernel's main loop, read from its machine code."""

import heapq
import itertools
import math
import re
from dataclasses import dataclass

_MATRIX = re.compile(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)")
_GLOBAL_LOAD = re.compile(r"(?:global|buffer|flat)_load_")
_WAIT = re.compile(
    r"s_waitcnt .*vmcnt\((\d+)\)|s_wait_loadcnt (\w+)$|s_wait_loadcnt_dscnt (?P<both>\w+)$"
)
_BRANCH = re.compile(r"s_(c?)branch\w* (\d+)$")
_MOST_LOADS_IN_FLIGHT = 64


@dataclass(frozen=True)
class MainLoop:
    """Counts for one wave. Bytes are those of one lane."""

    matrix_instructions: int
    flops: int
    other_vector_instructions: int
    """On all of the loop's branches together."""
    on_shortest_trip: int
    """Those of them that every trip needs. An attention seldom masks or rescales."""
    lds_bytes: int
    global_bytes: int
    global_waits: int
    barriers: int
    load_cover: float
    """The fewest matrix instructions that lie between a global load and the wait for it, by any
    path. A short loop may have all its loads before it, and then this is infinite."""

    @property
    def hides_its_loads(self):
        """Whether each load has a whole step's matrix instructions in which to arrive."""
        return self.load_cover >= self.matrix_instructions


def main_loops(listing):
    """The loops that have matrix instructions, the one with the most first.

    `listing` is a kernel's instructions by their addresses. The compiler lays out a loop's blocks
    in any order, so a loop is a strongly connected component of the control-flow graph.
    """
    successors = _successors(listing)
    products = {at for at, text in listing.items() if _MATRIX.match(text)}
    loops = [_measured(listing, successors, x) for x in _loops_through(products, successors) if x]
    return sorted(loops, key=lambda loop: -loop.matrix_instructions)


def _measured(listing, successors, addresses):
    loop = {at: [to for to in successors[at] if to in addresses] for at in addresses}
    body = [listing[at] for at in addresses]
    shapes = [found for each in body if (found := _MATRIX.match(each))]
    a_product = min(at for at in addresses if _MATRIX.match(listing[at]))
    loads = [at for at in addresses if _GLOBAL_LOAD.match(listing[at])]
    return MainLoop(
        matrix_instructions=len(shapes),
        flops=sum(2 * int(m) * int(n) * int(k) for m, n, k in (x.groups() for x in shapes)),
        other_vector_instructions=_count("v_", body) - len(shapes),
        on_shortest_trip=_shortest_trip(listing, loop, a_product),
        lds_bytes=sum(_bytes(x) for x in body if re.match("ds_(read|write|load|store)", x)),
        global_bytes=sum(_bytes(listing[at]) for at in loads),
        global_waits=_count(_WAIT, body),
        barriers=_count(r"s_barrier$|s_barrier_wait", body),
        load_cover=min((_cover(listing, loop, at) for at in loads), default=math.inf),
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


def _successors(listing):
    successors = {}
    for at, following in itertools.pairwise([*listing, None]):
        branch = _BRANCH.match(listing[at])
        ends = following is None or listing[at] == "s_endpgm" or (branch and not branch[1])
        successors[at] = [] if ends else [following]
        if branch:
            # The operand counts words from the next instruction, as a signed 16-bit number.
            successors[at].append(at + 4 + 4 * ((int(branch[2]) ^ 0x8000) - 0x8000))
    return successors


def _loops_through(addresses, successors):
    predecessors = {at: [] for at in successors}
    for at, following in successors.items():
        for each in following:
            predecessors[each].append(at)
    remaining = set(addresses)
    while remaining:
        at = remaining.pop()
        loop = _reachable(at, successors) & _reachable(at, predecessors)
        remaining -= loop
        yield loop


def _reachable(start, edges):
    """In one step or more."""
    found, pending = set(), [start]
    while pending:
        fresh = set(edges[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def _cheapest(starts, following, cost, is_goal):
    """The least total cost of the states on a path to a goal, by Dijkstra's algorithm."""
    queue, seen = sorted((0, state) for state in starts), set()
    while True:
        total, state = heapq.heappop(queue)
        if is_goal(state):
            return total
        if state not in seen:
            seen.add(state)
            for each in following(state):
                heapq.heappush(queue, (total + cost(state), each))


def _shortest_trip(listing, loop, start):
    def cost(at):
        return listing[at].startswith("v_") and not _MATRIX.match(listing[at])

    return _cheapest(loop[start], loop.get, cost, lambda at: at == start)


def _cover(listing, loop, load):
    """Loads return in order, and a wait lets the newest few stay in flight.

    So a state is an address and the number of loads that were issued after this one.
    """

    def following(state):
        at, newer = state
        return [(to, newer + bool(_GLOBAL_LOAD.match(listing[at]))) for to in loop[at]]

    def has_arrived(state):
        at, newer = state
        if wait := _WAIT.match(listing[at]):
            return newer >= int(wait[wait.lastindex], 0) >> (8 if wait["both"] else 0)
        return newer >= _MOST_LOADS_IN_FLIGHT

    def cost(state):
        return bool(_MATRIX.match(listing[state[0]]))

    return _cheapest([(to, 0) for to in loop[load]], following, cost, has_arrived)
