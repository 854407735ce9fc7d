"""Plans written by hand, so that the runtime is tested apart from code generation."""

import hashlib

from compiler import Options, Port, Program, targets
from compiler.ir.dims import ceil_div
from compiler.ir.signature import Signature
from compiler.ir.types import F32
from compiler.pipeline import realize
from compiler.plan import Block, Buffer, Kernel, Launch, LaunchSequence, Plan
from compiler.runtime import weights
from compiler.saved.compiled import Compiled

THREADS = 64
_TYPES = {"float32": "float", "int32": "int", "int64": "long long"}


class Writer:
    def __init__(self, target):
        self.target = targets.resolve(target)

    def launch(self, statement, count, sizes=None, shared_bytes=0, **buffers):
        """Runs `statement` for each `i` below `count`. It writes the first of the buffers."""
        sizes = {"count": count, **(sizes or {})}
        declared = [(f"{_TYPES[b.dtype.name]}*", name) for name, b in buffers.items()]
        declared += [("long long", name) for name in sizes]
        name = "k" + hashlib.sha256(repr((statement, declared)).encode()).hexdigest()[:12]
        architecture = self.target.architecture
        if architecture.is_gpu:
            source = f"""#include "{architecture.header}"
            KERNEL({THREADS}) {name}({", ".join(map(" ".join, declared))}) {{
              long long i = block_index() * {THREADS} + thread_index();
              if (i < count) {{ {statement}; }}
            }}"""
            kernel, blocks = (
                Kernel(name, "map", source, THREADS, shared_bytes),
                ceil_div(count, THREADS),
            )
        else:
            unpack = "".join(f"{t} {n} = ({t})words[{at}];" for at, (t, n) in enumerate(declared))
            source = f"""void {name}(const long *words, long first, long end, void *workspace) {{
              {unpack} for (long i = first; i < end; i++) {{ {statement}; }}
            }}"""
            kernel, blocks = Kernel(name, "map", source, 1, shared_bytes), count
        listed = tuple(buffers.values())
        return Launch(kernel, listed, listed[:1], tuple(sizes.values()), blocks, ())

    def add(self, out, a, b, **more):
        return self.launch("out[i] = a[i] + b[i]", out.shape[0], out=out, a=a, b=b, **more)

    def program(self, params, steps, results, faults=(), **options):
        def ports(prefix, buffers):
            return tuple(
                Port(f"{prefix}{at}", b.dtype, tuple(n if type(n) is int else "n" for n in b.shape))
                for at, b in enumerate(buffers)
            )

        plan, contents = weights.detach(Plan(Block(params, tuple(steps), results), faults))
        engine, code, code_hash = realize(plan, contents, self.target, Options(**options))
        signature = Signature(ports("x", params), ports("y", results))
        info = self.target.describe(self.target.toolchain_description())
        return Program(Compiled(info, "fp32", signature, plan, code, code_hash), engine, {})

    def doubling(self, length, times, shared_bytes=0, **options):
        """One sequence that doubles a vector so many times."""
        chain = [vector(length) for _ in range(times + 1)]
        launches = tuple(
            self.add(chain[at + 1], chain[at], chain[at], shared_bytes=shared_bytes)
            for at in range(times)
        )
        slots = tuple(slot for slot in (tuple(chain[1:-1:2]), tuple(chain[2:-1:2])) if slot)
        sequence = LaunchSequence(launches, slots, (chain[-1],), (length,))
        return self.program((chain[0],), [sequence], (chain[-1],), **options)


def vector(length, dtype=F32):
    return Buffer(dtype, (length,))


def weight(array, dtype=None):
    return Buffer(dtype or array.dtype, array.shape, array)


def alone(launch):
    return LaunchSequence((launch,), (), launch.written)
