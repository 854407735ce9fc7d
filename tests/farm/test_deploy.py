"""The KubeRay example stays in step with the package. No test here starts Kubernetes."""

import re
import tomllib
from importlib import import_module
from importlib.metadata import version

import yaml

from tests.environment import ROOT

SPEC = yaml.safe_load((ROOT / "deploy/raycluster.yaml").read_text())["spec"]


def test_the_manifest_names_the_ray_that_the_image_installs():
    assert f"ray=={SPEC['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    assert SPEC["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]


def test_ray_start_knows_every_start_parameter():
    import_module("farm.cluster")  # Sets Ray's environment before Ray is imported.
    start = import_module("ray.scripts.scripts").start
    flags = {flag for parameter in start.params for flag in parameter.opts}
    for group in (SPEC["headGroupSpec"], *SPEC["workerGroupSpecs"]):
        assert {f"--{name}" for name in group["rayStartParams"]} <= flags
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())


def test_the_image_gets_every_file_that_the_wheel_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    copied = re.findall(r"^!(.+)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.M)
    assert {*wheel["packages"], *wheel["force-include"], project["project"]["readme"]} <= {*copied}
