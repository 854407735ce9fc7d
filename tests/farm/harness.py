"""Small models, the `farm` command as a process, and loopback clusters."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

import onnx
import psutil
from onnx import TensorProto, helper

from farm.cli import main
from tests.environment import ROOT

FAULTY = str(Path(__file__).with_name("faulty_engine.py"))
WITH_FAULTY = ("--engine", FAULTY, "--precision", "fp32", "--commit", "c0ffee")


def write_model(path, *operators, fault="", shape=(2, 8)):
    operators = operators or ("Neg",)
    names = ["x", *(f"t{i}" for i in range(len(operators) - 1)), "y"]
    nodes = [helper.make_node(op, [names[i]], [names[i + 1]]) for i, op in enumerate(operators)]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in "xy")
    model = helper.make_model(
        helper.make_graph(nodes, "chain", [x], [y]),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=9,
        doc_string=fault,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def marked_processes(mark):
    """Those that inherited MARK=mark."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("MARK") == mark and process.pid != os.getpid():
                found.append(process)
    return found


class Farm:
    """Runs `farm` in a folder of its own, and knows every process that came of it."""

    def __init__(self, folder):
        self.folder = folder
        self.db = str(folder / "farm.db")
        self.mark = secrets.token_hex(8)
        self.environment = {
            **{key: value for key, value in os.environ.items() if not key.startswith("FARM_")},
            "FARM_CACHE": str(folder / "cache"),
            "GATE": str(folder / "gate"),
            "MARK": self.mark,
            "SPT_NOENV": "1",  # Or a Ray worker's title overwrites its environment.
            "PYTHONPATH": str(ROOT),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        self.started = []

    def start(self, *arguments, wrapper=(), **environment):
        log = self.folder / f"process-{len(self.started)}"
        with log.with_suffix(".out").open("w") as out, log.with_suffix(".err").open("w") as err:
            process = subprocess.Popen(
                # As the installed command does, without the current folder on the module path.
                [*wrapper, sys.executable, "-P", "-m", "farm", *map(str, arguments)],
                cwd=self.folder,
                env=self.environment | {"FARM_DB": self.db} | environment,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        process.out = log.with_suffix(".out").read_text
        process.err = log.with_suffix(".err").read_text
        self.started.append(process)
        return process

    def run(self, *arguments, code=0, **settings):
        process = self.start(*arguments, **settings)
        assert process.wait(timeout=500) == code, process.err()
        return process

    def json(self, *arguments, **settings):
        return json.loads(self.run(*arguments, "--format", "json", **settings).out())

    def query(self, *arguments):
        """The JSON of a command that starts no Ray. It runs here, which saves its imports."""
        printed = self.folder / "query.out"
        with chdir(self.folder), printed.open("w") as out, redirect_stdout(out):
            assert main([*arguments, "--db", self.db, "--format", "json"]) == 0
        return json.loads(printed.read_text())

    def node(self, *arguments, cores=1, **environment):
        """A node with a cache of its own, as on a machine of its own."""
        environment = {"FARM_CACHE": str(self.folder / f"cache-{len(self.started)}")} | environment
        node = self.start("node", "start", *arguments, "--cores", cores, **environment)
        wait_for(lambda: "is up" in node.out() or node.poll() is not None, "the node")
        assert node.poll() is None, node.err()
        node.address = node.out().split()[-1]
        return node

    def head(self, *arguments, **settings):
        return self.node("--head", "--port", free_port(), *arguments, **settings)

    def assert_no_process_is_left(self):
        with suppress(AssertionError):
            wait_for(lambda: not marked_processes(self.mark), "processes to end", 40)
        left = marked_processes(self.mark)
        assert not left, [(each, each.cmdline(), each.parent()) for each in left]

    def close(self):
        for process in self.started:
            process.terminate()
        for process in self.started:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout=20)
        for process in marked_processes(self.mark):
            with suppress(psutil.Error):
                process.kill()
