"""The store of compiled files, and the digest of the code that they were compiled from."""

import json
import os
import pickle
import threading
import time
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from matrixrun.cell.processes import wait_until
from matrixrun.node import code_version as versions
from matrixrun.node.cache_paths import interchangeable_path
from matrixrun.node.code_version import UnknownCode, code_version
from matrixrun.node.compile_store import CompileStore, EntryId


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def add(store, folder, name, size=1000, family="f"):
    write(folder / name, "x" * size)
    store.add(EntryId("p", family, name), folder, [name], [])


def names(entries):
    return [entry.path.stem.rpartition("-")[2] for entry in entries]


def test_the_least_recently_used_entry_is_evicted(tmp_path):
    store = CompileStore(tmp_path / "store", 4000)
    for age, name in enumerate("abc"):
        add(store, tmp_path / "one", name)
        os.utime(store.entries()[0].path, (age, age))
    store.extract(store.entries()[-1], tmp_path / "two")
    add(store, tmp_path / "one", "d")
    assert sorted(names(store.entries())) == ["a", "c", "d"]


def test_an_entry_that_alone_exceeds_the_limit_evicts_nothing(tmp_path):
    store = CompileStore(tmp_path / "store", 4000)
    add(store, tmp_path / "one", "a")
    with pytest.raises(ValueError, match="compile_cache_size"):
        add(store, tmp_path / "one", "b", size=5000)
    assert names(store.entries()) == ["a"] and not (store.folder / "partial").exists()


def test_a_cells_own_entry_comes_first_and_then_its_familys(tmp_path):
    store = CompileStore(tmp_path / "store", 10**6)
    for name, family in (("own", "f"), ("sibling", "f"), ("other", "g")):
        add(store, tmp_path / "one", name, family=family)
    assert names(store.select(EntryId("p", "f", "own"))) == ["own", "sibling", "other"]
    assert store.select(EntryId("q", "f", "own")) == []


def test_adding_to_an_entry_keeps_its_files_with_their_paths_times_and_modes(tmp_path):
    store, entry_id = CompileStore(tmp_path / "store", 10**6), EntryId("p", "f", "c")
    one, two, new = (tmp_path / name for name in ("one", "two", "new"))
    write(one / "a", f"at {one}/a").chmod(0o755)
    os.utime(one / "a", ns=(5, 1_700_000_000_123_456_789))
    write(two / "sub/b", f"at {two}/sub/b")
    store.add(entry_id, one, ["a"], [])
    assert not store.add(entry_id, two, ["sub/b"], [])  # It began before the first had passed.
    assert store.add(entry_id, two, ["sub/b"], store.entries())
    store.extract(*store.entries(), new)
    assert [(new / name).read_text() for name in ("a", "sub/b")] == [f"at {new}/a", f"at {new}/sub/b"]
    assert (new / "a").stat().st_mtime_ns == 1_700_000_000_123_456_789 and os.access(new / "a", os.X_OK)


@pytest.mark.parametrize("prefixes", [("/tmp/a/1", "/tmp/longer/1234"), ("/é" * 40, "/x" * 70)])
def test_one_cache_path_can_replace_another_in_a_pickle_with_a_checksum(prefixes):
    old, new = (bytes(interchangeable_path(prefix)) for prefix in prefixes)
    stored = pickle.dumps({"path": old + b"/kernel", "again": [b"at " + old]})
    moved = stored.replace(old, new)
    assert new.startswith(prefixes[1].encode()) and pickle.loads(moved)["path"] == new + b"/kernel"
    assert zlib.crc32(moved) == zlib.crc32(stored)


def entry_of_format_1(path, root, name):
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = json.dumps({"format": 1, "root": root}).encode()
        member = zipfile.ZipInfo(name)
        member.comment = b"1700000000000000000"
        archive.writestr(member, f"{root}/{name}")


def test_an_entry_of_format_1_opens_and_cannot_write_outside_the_cache(tmp_path):
    store, target = CompileStore(tmp_path, 10**6), tmp_path / "cache"
    root = "/" + "x" * (len(str(target)) - 1)
    entry_of_format_1(tmp_path / "p-f-c.zip", root, "triton/kernel")
    store.extract(*store.entries(), target)
    assert (target / "triton/kernel").read_text() == f"{target}/triton/kernel"
    entry_of_format_1(tmp_path / "p-f-c.zip", root, "../outside")
    with pytest.raises(ValueError, match="outside the cache"):
        store.extract(*store.entries(), target)


def make_environment(root):
    site, checkout = root / "site", root / "checkout"
    for package, entry_points in (("vllm", ""), ("plugin", "[vllm.general_plugins]"), ("torch", "")):
        write(site / package / "__init__.py")
        write(
            site / f"{package}-1.dist-info/RECORD", f"{package}/__init__.py,sha256=a,0\n../../bin/x,{root},1"
        )
        write(site / f"{package}-1.dist-info/entry_points.txt", entry_points)
    origin = {"url": checkout.as_uri(), "dir_info": {"editable": True}}
    write(site / "editable-1.dist-info/direct_url.json", json.dumps(origin))
    write(checkout / "src/editable/ops.py")
    write(root / "project/ops/kernel.py")
    return [str(root / "project"), str(site), str(root / "missing")]


@pytest.mark.parametrize(
    ("edited", "counts"),
    [
        ("site/vllm/__init__.py", True),
        ("site/plugin/__init__.py", True),
        ("site/torch-2.dist-info/RECORD", True),
        ("site/dropped_in.py", True),
        ("checkout/src/editable/ops.py", True),
        ("checkout/csrc/kernel.cu", True),
        ("checkout/src/editable/_C.so", True),
        ("project/ops/kernel.py", True),
        ("project/suites/a.yaml", False),
        ("project/.venv/lib/x.py", False),
        ("project/.#kernel.py", False),
        ("project/llama.c/notes.txt", False),
        ("checkout/README.md", False),
    ],
)
def test_the_code_version_changes_with_code_and_nothing_else(tmp_path, edited, counts):
    import_path = make_environment(tmp_path)
    before = code_version(import_path, time.time())
    write(tmp_path / edited, "torch/__init__.py,sha256=b,0")
    assert (code_version(import_path, time.time()) != before) == counts


def test_attempts_that_start_together_share_a_walk_but_not_one_from_before_they_asked(tmp_path, monkeypatch):
    import_path, since = make_environment(tmp_path), time.time() + 60
    hash_code, walks, first_may_end = versions._hash_code, [], threading.Event()

    def slow_first_walk(*arguments):
        walks.append(digest := hash_code(*arguments))
        first_may_end.wait()
        return digest

    asked, clock = threading.Semaphore(0), time.monotonic

    def counted_clock():
        now = clock()
        asked.release()
        return now

    monkeypatch.setattr(versions, "_hash_code", slow_first_walk)
    monkeypatch.setattr(versions, "time", SimpleNamespace(monotonic=counted_clock))
    with ThreadPoolExecutor(5) as threads:
        first = threads.submit(code_version, import_path, since)
        assert wait_until(lambda: bool(walks), 30)
        write(tmp_path / "project/ops/kernel.py", "edited")
        others = [threads.submit(code_version, import_path, since) for _ in range(4)]
        for _ in range(6):  # The first has read the clock twice.
            asked.acquire()
        first_may_end.set()

    assert len(set(walks)) == len(walks) == 2
    assert [each.result() for each in (first, *others)] == [walks[0], *[walks[1]] * 4]


def test_the_same_code_in_another_place_has_the_same_version(tmp_path):
    paths = [make_environment(tmp_path / name) for name in ("job-1", "job-22")]
    assert len({code_version(import_path, time.time()) for import_path in paths}) == 1


def test_code_that_changed_after_the_start_has_no_version(tmp_path):
    with pytest.raises(UnknownCode, match=r"kernel\.py changed during the run"):
        code_version(make_environment(tmp_path), time.time() - 60)
