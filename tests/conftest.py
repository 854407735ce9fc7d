import gc
import os

import pytest

# ONNX Runtime has a telemetry client, and tests talk to loopback only.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_collection_finish():
    gc.freeze()  # The collected tests and their modules live to the end, so scanning them is waste.


@pytest.fixture(scope="session", autouse=True)
def scratch_cache(tmp_path_factory):
    """Tests leave the user's own cache alone, unless FARM_CACHE asks for one."""
    with pytest.MonkeyPatch.context() as patch:
        if "FARM_CACHE" not in os.environ:
            patch.setenv("FARM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield
