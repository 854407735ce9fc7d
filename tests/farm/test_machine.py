"""The GPUs and cores that a node offers, read from kernel files that the tests write."""

import os

import pytest

from farm.cluster import gpus
from farm.cluster.gpus import CUDA, HIP, ROCR
from farm.jobs import machine
from tests.farm.harness import write_model

MI300, RX9070, RAPHAEL, STRIX, RENOIR = 90402, 120001, 100306, 110501, 90012


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in (ROCR, HIP, CUDA, "KUBERNETES_SERVICE_HOST"):
        monkeypatch.setenv(name, "")  # So that what the code under test sets is undone too.
        monkeypatch.delenv(name)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def amd_machine(root, *targets):
    """Nine processors, so that node numbers pass 9; then cards, with one of another container."""
    nodes = [(0, 0)] * 9 + [(8, target) for target in (*targets, MI300)]
    for number, (simds, target) in enumerate(nodes):
        properties = (
            f"simd_count {simds}\ndrm_render_minor {128 + number}\n"
            f"gfx_target_version {target}\nunique_id {0xA0 + number - 9 << 56}\n"
        )
        write(root, {f"sys/class/kfd/kfd/topology/nodes/{number}/properties": properties})
    return write(root, {f"dev/dri/renderD{137 + number}": "" for number in range(len(targets))})


def offered(root, nvidia=0):
    gpus.prepare(root)
    chosen = gpus.choose(nvidia, root)
    if chosen:  # Ray reads one or the other, depending on whether `amdsmi` is installed.
        assert os.environ[HIP] == os.environ[CUDA] == ",".join(chosen)
    return chosen


@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        ({}, [0, 1, 2, 3]),
        ({HIP: "3,1"}, [3, 1]),
        ({CUDA: "2"}, [2]),
        ({HIP: "1", CUDA: "2"}, [1]),
        ({HIP: "", CUDA: "2"}, []),
        ({HIP: "2,2,-1,0"}, [2]),
        ({HIP: "1,7"}, [1]),
        ({HIP: "GPU-a2"}, [2]),
        ({ROCR: ""}, []),
        ({ROCR: "2,3"}, [2, 3]),
        ({ROCR: "GPU-a3,0"}, [3, 0]),
        ({ROCR: "2,3", HIP: "1"}, [3]),
        ({ROCR: "2,3", CUDA: "1"}, [3]),
        ({ROCR: "2,3", CUDA: "2,3"}, [2, 3]),
        ({ROCR: "2,3", HIP: "2,3"}, []),
    ],
)
def test_the_three_variables_select_cards_as_rocm_does(tmp_path, monkeypatch, variables, cards):
    root = amd_machine(tmp_path, *[MI300] * 4)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    seen_by_jobs = []
    for gpu in offered(root):
        monkeypatch.setenv(HIP, gpu)
        (card,) = gpus.visible_amd_gpus(root).values()
        seen_by_jobs.append(card.uuid[:6])
    assert seen_by_jobs == [f"GPU-a{card}" for card in cards]


@pytest.mark.parametrize(
    ("targets", "nvidia", "expected"),
    [
        ([RAPHAEL, RX9070], 0, ["1"]),
        ([RX9070, RENOIR, RX9070], 0, ["0", "2"]),
        ([RAPHAEL], 2, ["0", "1"]),
        ([STRIX], 0, ["0"]),
        ([], 1, ["0"]),
    ],
)
def test_an_integrated_gpu_is_used_only_if_it_is_alone(tmp_path, targets, nvidia, expected):
    assert offered(amd_machine(tmp_path, *targets), nvidia) == expected


def test_a_command_for_one_model_passes_over_an_integrated_gpu(cli, tmp_path, monkeypatch):
    cards = [gpus.AmdGpu("gfx1036", "GPU-0"), gpus.AmdGpu("gfx1201", "GPU-1")]
    monkeypatch.setattr(gpus, "_amd_gpus", lambda root: cards)
    write_model(tmp_path / "model.onnx", "Neg")
    assert cli("run", "model.onnx", "--target", "ref").code == 0
    assert os.environ[HIP] == "1"


def test_an_integrated_gpu_can_be_chosen_by_hand(tmp_path, monkeypatch):
    monkeypatch.setenv(HIP, "0")
    assert offered(amd_machine(tmp_path, STRIX, RX9070)) == ["0"]


def test_rays_slot_numbers_count_the_cards_that_hip_shows(monkeypatch):
    assert gpus.gpu_in_slot(1) == "1"
    monkeypatch.setenv(HIP, "2,3")
    assert gpus.gpu_in_slot(1) == "3"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "450000 100000"}, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        ("3:cpu,cpuacct:/pod", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
    ],
)
def test_the_cpu_quota_is_the_tightest_of_the_control_groups(tmp_path, membership, files, cores):
    write(tmp_path, {"proc/self/cgroup": membership})
    write(tmp_path / "sys/fs/cgroup", files)
    assert machine.cpu_quota(tmp_path) == cores


@pytest.mark.parametrize(
    ("quota", "in_pod", "usable", "pinned"),
    [(None, False, 8, [0, 1]), (4, False, 4, None), (None, True, 8, None), (8, True, 8, [0, 1])],
)
def test_jobs_are_pinned_only_to_cores_that_neighbours_cannot_have(
    tmp_path, monkeypatch, quota, in_pod, usable, pinned
):
    monkeypatch.setattr(machine, "_allowed_cores", lambda: list(range(8)))
    monkeypatch.setattr(machine, "cpu_quota", lambda: quota)
    if in_pod:
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "localhost")
    assert len(machine.usable_cores()) == usable
    with machine.lease(tmp_path, 2, 0, pytest.fail) as cores:
        assert cores == pinned
