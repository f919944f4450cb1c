"""A damaged manifest is refused, or else reads as it was written."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from relit.torch.state.errors import CheckpointError
from relit.torch.state.folder import MANIFEST, Damaged, Folder

WHOLE = next(Path(__file__).parent.glob(f"first_format_checkpoint/*/{MANIFEST}")).read_bytes()
FIELDS = json.loads(WHOLE)
VALUES = st.sampled_from([None, True, "", "1", "x", [], [1], {}, {"": {}}]) | st.integers() | st.floats()


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoint")

    def check(content):
        (directory / MANIFEST).write_bytes(content)
        with contextlib.suppress(Damaged, CheckpointError):
            assert {**Folder(directory.parent).manifest(directory.name), "sha256": FIELDS["sha256"]} == FIELDS

    return check


@given(st.integers(0, len(WHOLE)), st.sampled_from([0, 1, 9, len(WHOLE)]), st.binary(max_size=4))
@example(0, 0, b"[" * 200_000)
def test_damaged_bytes(check, at, lost, added):
    check(WHOLE[:at] + added + WHOLE[at + lost :])


@given(st.sampled_from(sorted(FIELDS)), VALUES)
@example("format", float("inf"))
def test_any_value_in_any_field(check, name, value):
    check(json.dumps({**FIELDS, name: value}).encode())
