"""The file store, from the client and from ranks, and files that would be lost with a worker."""

import hashlib
import os
import random
import re
import tempfile
from pathlib import Path

import pytest

import relit
from tests.contract import work
from tests.support import run_program

LARGE = random.Random(0).randbytes(9 << 20)


def digest_of_key(key):
    with tempfile.TemporaryDirectory() as folder:
        relit.get(key, folder)
        return hashlib.sha256(Path(folder, key.rpartition("/")[2]).read_bytes()).hexdigest()


def publish():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights").write_bytes(LARGE)
        Path(folder, "empty").touch()
        relit.put(f"published/{work.rank()}", folder, contents=True)


@pytest.fixture(scope="module")
def run(site, tmp_path_factory):
    early = tmp_path_factory.mktemp("early") / "data.bin"
    early.write_bytes(LARGE)
    relit.put("early/renamed.bin", early)
    with relit.fn(work.run).to(site.compute().distribute("spmd", workers=2)) as run:
        yield run


def test_ranks_get_what_was_put_before_there_was_a_gang(run):
    assert run(digest_of_key, "early/renamed.bin") == [hashlib.sha256(LARGE).hexdigest()] * 2


def test_what_ranks_put_is_seen_by_the_client_and_by_each_other(run, tmp_path):
    run(publish)
    listing = [{"name": f"{rank}/", "is_directory": True, "locale": "store"} for rank in (0, 1)]
    assert [relit.ls("published"), *run(relit.ls, "published/")] == [listing] * 3
    assert run(digest_of_key, "published/1/weights") == [hashlib.sha256(LARGE).hexdigest()] * 2
    relit.get("published/1", tmp_path)
    assert {path.name: path.read_bytes() for path in (tmp_path / "1").iterdir()} == {
        "weights": LARGE,
        "empty": b"",
    }
    run(relit.rm, "published/0", recursive=True, workers=[1])
    assert relit.ls("published") == listing[1:]


def test_a_missing_key_is_the_same_error_on_a_rank(run):
    with pytest.raises(relit.DataStoreError, match="no key 'absent/key'"):
        run(relit.get, "absent/key")


def test_no_file_that_a_rank_wrote_is_lost_in_silence(site, tmp_path):
    (tmp_path / "requirements.txt").touch()
    program = """
    import pathlib
    import relit

    def train():
        pathlib.Path("runs").mkdir()
        pathlib.Path("runs/small.txt").write_text("kept")
        pathlib.Path("large.bin").write_bytes(bytes(5000))

    if __name__ == "__main__":
        image = relit.Image().run_bash("touch made-by-a-step")
        relit.fn(train).to(relit.Compute(cpus=0.25, image=image))()
    """
    output = run_program(tmp_path, program, env={**site.environment, "RELIT_FETCH_LIMIT": "1Ki"})
    if (tmp_path / "large.bin").exists():
        assert (tmp_path / "runs/small.txt").read_text() == "kept"
        assert "lost" not in output
    else:
        folder = Path(re.search(r"are saved in (\S+):", output)[1])
        assert folder.is_relative_to(os.environ["XDG_STATE_HOME"])
        saved = {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()}
        assert saved == {"small.txt": "kept"}
        assert re.search(r"Warning: these files are lost .*/large.bin \(", output)
