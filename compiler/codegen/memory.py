"""Loads and stores, as wide as the lanes allow."""

from compiler.codegen import scalars
from compiler.codegen.body import Body, Scope, Term
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.plan import Buffer


def load(body: Body, buffer: Buffer, at: Dim, guard: Term | None = None) -> Term:
    """The element, in its arithmetic type. Where `guard` is false it is not read, and is junk."""
    name, stored = body.function.buffer(buffer), scalars.stored_as(buffer.dtype)
    ctype, decode = scalars.computed_as(buffer.dtype), scalars.decode(buffer.dtype)
    guards = [] if guard is None else [guard]
    checked = guard is not None and not guard.assumed
    run = None if guard and guard.varies else _run(body, at)
    if run is not None:
        start, width = run
        if body.gpu:
            template = f"load_pack<{width}>({name} + {{0}}{', {1}' * checked})"
            pack = body.let(f"Pack<{stored}, {width}>", template, body.index(start), *guards)
            return _each_lane(body, at, pack, ctype, decode.format("{0}.v[{1}]"))
        if checked:
            template = f"{{1}} ? {name} + {{0}} : (const {stored}*)ZEROS"
            pointer = body.let(f"const {stored}*", template, body.index(start), *guards)
            return _each_lane(body, at, pointer, ctype, decode.format("{0}[{1}]"))
    element = decode.format(f"{name}[{{0}}]")
    return body.let(
        ctype, f"{{1}} ? {element} : 0" if checked else element, body.index(at), *guards
    )


def _each_lane(body: Body, at: Dim, run: Term, ctype: str, template: str) -> Term:
    lanes = body.index_scope(at).lanes
    assert lanes is not None
    return body.let(ctype, template, run, body.index(lanes.symbol))


def store(body: Body, scope: Scope, buffer: Buffer, at: Dim, term: Term) -> None:
    name, element = body.function.buffer(buffer, written=True), scalars.encode(buffer.dtype)
    run = _run(body, at) if body.gpu else None
    if run is None:
        body.write(f"{name}[{{1}}] = {element};", term, body.index(at), scope=scope)
        return
    start, pack = body.index(run[0]), body.name("out")
    loop = body.write(f"{pack}.v[l] = {element};", term, scope=scope, each_lane=True)
    assert loop is not None
    loop.before.append(f"Pack<{scalars.stored_as(buffer.dtype)}, {run[1]}> {pack};")
    loop.after.append(f"store_pack({name} + {start.text}, {pack});")


def _run(body: Body, at: Dim) -> tuple[Dim, int] | None:
    """The first element and the count, if the lanes are neighbours and, on a GPU, aligned."""
    lanes = body.index_scope(at).lanes
    if lanes is None or lanes.capacity is None:
        return None
    start = at - lanes.symbol
    if body.varies(start) or (body.gpu and not dims.is_multiple(start, lanes.capacity)):
        return None
    return start, lanes.capacity
