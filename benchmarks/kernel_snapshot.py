"""The half of `kernel_diff.py` that runs inside each of the two commits.

It answers requests, each a line of JSON. Since every commit runs its own copy, this file follows
the compiler's internals, and only the form of the requests and the answers has to stay the same.
"""

import hashlib
import io
import json
import sys
import zlib
from functools import cache

import numpy as np
from elftools.elf.elffile import ELFFile

from compiler import Error, Options, codegen, dump, frontend, passes, targets
from compiler.plan import Kernel
from compiler.runtime import weights
from compiler.schedule import schedule_graph
from compiler.toolchains.build import fingerprint

SAMPLED_ELEMENTS = 997
CODE_SECTIONS = (".text", ".rodata", ".nv.constant")


@cache
def toolchain_of(target):
    return targets.resolve(target).toolchain()


def snapshot(model, target, precision):
    """The launch plan without its kernels' names, and the kernels in the order of their use."""
    toolchain = toolchain_of(target)
    try:
        graph = frontend.import_model(model, None, mapped=True).graph
        graph = passes.optimize(graph, precision, toolchain.architecture, Options())
        schedule = schedule_graph(graph, toolchain.architecture)
        plan, contents = weights.detach(codegen.lower(schedule, toolchain.architecture))
    except Error as error:
        return {"plan": f"refused: {error}", "launched": [], "kernels": {}}
    launches = list(plan.main.launches())
    used = [each.kernel for each in launches] + [each.wide.kernel for each in launches if each.wide]
    return {
        "plan": {
            **without(dump.describe_plan(plan, set(contents)), "kernel", "graph"),
            "wide": [each.wide is not None for each in launches],
            "weights": sorted(map(checksum, contents.values())),
        },
        "launched": [kernel.name for kernel in used],
        "kernels": {
            kernel.name: {"source": kernel.source, "fingerprint": fingerprint(toolchain, [kernel])}
            for kernel in set(used)
        },
    }


def without(item, *keys):
    if isinstance(item, dict):
        return {key: without(each, *keys) for key, each in item.items() if key not in keys}
    return [without(each, *keys) for each in item] if isinstance(item, list) else item


def checksum(array):
    """Of a sample of the elements, which is enough to notice another packing."""
    places = np.linspace(0, array.size - 1, min(array.size, SAMPLED_ELEMENTS)).astype(np.int64)
    return zlib.crc32(array.flat[places].tobytes())


def machine_code(target, source):
    """A hash of the instructions and constants of one kernel, which has no symbol's name in it."""
    image = toolchain_of(target).build([Kernel("", "", source)]).image
    sections = ELFFile(io.BytesIO(image)).iter_sections()
    code = b"".join(each.data() for each in sections if each.name.startswith(CODE_SECTIONS))
    return hashlib.sha256(code).hexdigest()


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        answer = machine_code(**request) if "source" in request else snapshot(**request)
        print(json.dumps(answer), flush=True)
