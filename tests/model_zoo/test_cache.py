import errno
import os
import subprocess
import sys

import pytest

from model_zoo import Cache, FetchError, Settings


def filling(size):
    return lambda folder: (folder / "file").write_bytes(bytes(size))


def use(cache, key):
    with cache.entry(key, key, filling(100), 100):
        pass


def labels(cache):
    return sorted(entry.label for entry in cache.entries())


def test_the_least_recently_used_goes_first():
    cache = Cache(Settings(limit=250))
    for age, key in enumerate("ab"):
        use(cache, key)
        os.utime(cache.root / "entries" / key / "receipt.json", (age, age))
    use(cache, "a")
    use(cache, "c")
    assert labels(cache) == ["a", "c"]


def test_what_is_in_use_stays_even_over_the_cap():
    cache = Cache(Settings(limit=50))
    with cache.entry("a", "a", filling(100)) as folder:
        use(cache, "b")
        cache.make_room()
        assert labels(cache) == ["a"]
        assert (folder / "file").exists()
    cache.make_room()
    assert labels(cache) == []


def test_a_process_killed_while_filling_leaves_no_lock_and_no_finished_entry():
    script = """
import os, model_zoo
def fill(folder):
    (folder / "part").write_text("half")
    os.kill(os.getpid(), 9)
model_zoo.Cache(model_zoo.Settings()).entry("a", "a", fill).__enter__()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    cache = Cache(Settings())
    assert not cache.holds("a")
    with cache.entry("a", "a", lambda folder: (folder / "part").rename(folder / "whole")) as folder:
        assert (folder / "whole").read_text() == "half"


def test_a_full_disk_is_the_farms_trouble():
    def fill(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(FetchError, match="disk is full") as caught:
        Cache(Settings()).entry("a", "a", fill).__enter__()
    assert caught.value.transient


def test_a_remembered_digest_follows_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("model_zoo.cache._REMEMBER_DIGESTS_FROM", 0)
    cache, path = Cache(Settings()), tmp_path / "file"
    path.write_text("a")
    before = cache.sha256(path)
    path.write_text("ab")
    assert cache.sha256(path) != before
