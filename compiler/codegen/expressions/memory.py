"""Loads and stores, as wide as the lanes allow."""

from collections.abc import Sequence

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import MOST_LANES, Body, Scope, Term
from compiler.codegen.rendered import BufferRef
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.primitives import Op
from compiler.ir.types import BF16, BOOL, BYTES, F16, I8, I16, U8, DType

ZEROS = 8192
"""The length of the array in `kernels/cpu/cpu.h` that a CPU reads in place of padding."""
BYTES_HEADER = "gpu/bytes.h"
_VECTORS = {"float": "FloatLanes", "i32": "IntLanes"}
_SHORT_INTEGERS = (I8, U8, I16)


def load(
    body: Body, buffer: BufferRef, at: Dim, guard: Term | None = None, base: str | None = None
) -> Term:
    """The element, in its arithmetic type. Where `guard` is false it is not read, and is 0.

    `base` may name a pointer to read instead: one to a like buffer that is no larger. On a CPU it
    cannot have a guard, whose choice of zeros may move out of the pointer's scope.
    """
    name, stored = base or body.function.buffer(buffer), scalars.stored_as(buffer.dtype)
    ctype, decode = held_as(body, buffer.dtype), scalars.decode(buffer.dtype)
    guards = [] if guard is None else [guard]
    checked = guard is not None and not guard.assumed
    run = None if guard and guard.varies else _run(body, at)
    if body.gpu and (run or body.second_stage):
        start, width = run or (at, 1)
        arguments = f"<{width}>({name} + {{0}}{', {1}' * checked})"
        offset = _offset(body, buffer, start)
        if buffer.dtype in BYTES and width % 4 == 0 and not body.second_stage:
            body.function.include(BYTES_HEADER)
            kind = f"BytePack<{stored}, {width}>"
            pack = body.let(kind, f"load_bytes{arguments}", offset, *guards)
            return _each_lane(body, at, pack, "i32", "{0}[{1}]")
        pack = _load_pack(body, stored, width, arguments, offset, *guards)
        if run is None:
            return body.let(ctype, decode.format("{0}.v[0]"), pack)
        return _each_lane(body, at, pack, ctype, decode.format("{0}.v[{1}]"))
    if run is not None and (checked or _is_widened(body, buffer, at)):
        pointer = _pointer(body, name, stored, run[0], guard if checked else None)
        if not _is_widened(body, buffer, at):
            return _each_lane(body, at, pointer, ctype, decode.format("{0}[{1}]"))
        vector = body.let(_VECTORS[ctype], f"load_{stored}({{}}, {run[1]})", pointer)
        lane = "{0}.v[{1}] != 0" if buffer.dtype == BOOL else "{0}.v[{1}]"
        return _each_lane(body, at, vector, ctype, lane)
    if checked and not body.gpu and not _is_consecutive(body, at):
        # GCC 12 vectorises strided loads in a branch under the wrong mask, so there is no branch.
        choice = scalars.BY_MASK[Op.SELECT, "u64"].format(
            "{1}", f"(u64)({name} + {{0}})", "(u64)ZEROS"
        )
        element = decode.format(f"(*(const {stored}*)({choice}))")
        return body.let(ctype, element, body.index(at), *guards)
    element = decode.format(f"{name}[{{0}}]")
    template = f"{{1}} ? {element} : 0" if checked else element
    term = body.let(ctype, template, _offset(body, buffer, at), *guards)
    lanes = body.index_scope(at).lanes
    if lanes and guard is None and stored == ctype and _is_consecutive(body, at):
        term.in_memory = name, at - lanes.symbol
    return term


def _load_pack(body: Body, stored: str, width: int, arguments: str, *operands: Term) -> Term:
    ctype = f"Pack<{stored}, {width}>"
    if body.second_stage is None:
        return body.let(ctype, f"load_pack{arguments}", *operands)
    words = body.let("auto", f"load_words{arguments}", *operands)
    body.loads_in_second_stage |= words.scope is body.second_stage
    # The unused operand places the statement.
    later = Term("", "void", body.second_stage)
    return body.let(ctype, f"as_pack<{width}, {stored}>({{0}})", words, later)


def _offset(body: Body, buffer: BufferRef, at: Dim) -> Term:
    return body.offset(at, dims.product(buffer.shape))


def held_as(body: Body, dtype: DType) -> str:
    """The C type of a value that needs no arithmetic to stay in its range.

    A CPU's compiler sizes a loop's vectors by its narrowest variable, so none is under 32 bits.
    """
    return "i32" if not body.gpu and dtype in _SHORT_INTEGERS else scalars.computed_as(dtype)


def _is_widened(body: Body, buffer: BufferRef, at: Dim) -> bool:
    """Whether a CPU converts the run with one instruction."""
    lanes = body.index_scope(at).lanes
    if body.gpu or lanes is None or lanes.count != str(lanes.capacity):
        return False
    is_vector = (
        lanes.capacity in (4, 8, 16) and int(lanes.count) <= body.function.architecture.lanes
    )
    return is_vector and buffer.dtype in (F16, BF16, BOOL, *_SHORT_INTEGERS)


def _pointer(body: Body, name: str, stored: str, start: Dim, guard: Term | None) -> Term:
    """Where a run starts. If it can be, the choice of zeros is made outside the loop over runs."""
    ctype = f"const {stored}*"
    if guard is None:
        return body.let(ctype, f"{name} + {{}}", body.index(start))
    outer, inner = body.split(start, guard.scope)
    low, high = dims.bounds(inner)
    if low < 0 or high > ZEROS - MOST_LANES:
        outer, inner = start, 0
    body.function.require(f"sizeof(ZEROS) / sizeof(u64) >= {ZEROS}")
    chosen = body.let(ctype, f"{{}} ? {name} + {{}} : ({ctype})ZEROS", guard, body.index(outer))
    return chosen if inner == 0 else body.let(ctype, "{} + {}", chosen, body.index(inner))


def _each_lane(body: Body, at: Dim, run: Term, ctype: str, template: str) -> Term:
    lanes = body.index_scope(at).lanes
    assert lanes is not None
    return body.let(ctype, template, run, body.index(lanes.symbol))


def store(body: Body, scope: Scope, buffer: BufferRef, at: Dim, term: Term) -> None:
    name, element = body.function.buffer(buffer, written=True), scalars.encode(buffer.dtype)
    run = _run(body, at) if body.gpu or _is_widened(body, buffer, at) else None
    if run is None and buffer.dtype == F16 and _is_widened(body, buffer, at):
        term, element = _rounded_together(body, scope, term), "{0}"
    if run is None:
        body.write(f"{name}[{{1}}] = {element};", term, _offset(body, buffer, at), scope=scope)
        return
    start, pack = _offset(body, buffer, run[0]), body.name("out")
    stored = scalars.stored_as(buffer.dtype)
    if body.gpu:
        ctype, call = f"Pack<{stored}, {run[1]}>", f"store_pack({name} + {start.text}, {pack})"
    else:
        ctype, element = _VECTORS[held_as(body, buffer.dtype)], "{0}"
        call = f"store_{stored}({name} + {start.text}, {pack}, {run[1]})"
    loop = body.write(f"{pack}.v[l] = {element};", term, scope=scope, each_lane=True)
    assert loop is not None
    loop.before.append(f"{ctype} {pack};")
    loop.after.append(f"{call};")


def store_interleaved(
    body: Body, scope: Scope, buffer: BufferRef, elements: Sequence[tuple[Dim, Term]]
) -> None:
    """Stores several elements for each of a CPU's lanes, given their offsets.

    Short integers that are neighbours become one word, so that a vector of words is stored at once.
    The C compiler would leave a loop that stores single bytes scalar, with all that it computes.
    """
    (first, _), ways, bits = elements[0], len(elements), 8 * buffer.dtype.itemsize
    are_neighbours = all(at - first == way for way, (at, _) in enumerate(elements))
    is_word = buffer.dtype in _SHORT_INTEGERS and ways * bits in (16, 32)
    is_whole = is_word and are_neighbours and dims.is_multiple(first, ways)
    run = _run(body, first // ways) if is_whole and _is_widened(body, buffer, first) else None
    if run is None:
        for at, term in elements:
            store(body, scope, buffer, at, term)
        return
    words, start = body.name("out"), body.index(run[0] * ways)
    address = f"{body.function.buffer(buffer, written=True)} + {start.text}"
    parts = " | ".join(f"((u32){{}} & {2**bits - 1}) << {way * bits}" for way in range(ways))
    terms = (term for _, term in elements)
    loop = body.write(f"{words}.v[l] = {parts};", *terms, scope=scope, each_lane=True)
    assert loop is not None
    loop.before.append(f"IntLanes {words};")
    loop.after.append(f"store_i{ways * bits}((void*)({address}), {words}, {run[1]});")


def store_quantised(body: Body, scope: Scope, buffer: BufferRef, at: Dim, steps: Term) -> bool:
    """Rounds and saturates a GPU's floats a word at a time, if the lanes make whole words."""
    run = _run(body, at)
    if run is None or run[1] % 4:
        return False
    name, pack = body.function.buffer(buffer, written=True), body.name("out")
    start = _offset(body, buffer, run[0])
    loop = body.write(f"{pack}.v[l] = {{0}};", steps, scope=scope, each_lane=True)
    assert loop is not None
    loop.before.append(f"Pack<float, {run[1]}> {pack};")
    loop.after.append(f"store_quantised({name} + {start.text}, {pack});")
    return True


def _rounded_together(body: Body, scope: Scope, term: Term) -> Term:
    """`term` as fp16, for a CPU's lanes that are then stored apart."""
    wide, narrow = body.name("out"), body.name("out")
    loop = body.write(f"{wide}.v[l] = {{}};", term, scope=scope, each_lane=True)
    assert loop is not None
    loop.before += [f"FloatLanes {wide};", f"half {narrow}[LANES];"]
    loop.after.append(f"store_half({narrow}, {wide}, {loop.lanes.count});")
    scope.close_lane_loop()
    return Term(f"{narrow}[l]", "half", scope, varies=True)


def _is_consecutive(body: Body, at: Dim) -> bool:
    lanes = body.index_scope(at).lanes
    return lanes is not None and not body.varies(at - lanes.symbol)


def _run(body: Body, at: Dim) -> tuple[Dim, int] | None:
    """The first element and the count, if the lanes are neighbours and, on a GPU, aligned."""
    lanes = body.index_scope(at).lanes
    if lanes is None or lanes.capacity is None:
        return None
    start = at - lanes.symbol
    if body.varies(start) or (body.gpu and not dims.is_multiple(start, lanes.capacity)):
        return None
    return start, lanes.capacity
