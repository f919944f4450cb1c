import secrets

import pytest

from tests import support
from tests.cli.shell import Shell


@pytest.fixture
def shell(tmp_path):
    """Whatever a test's commands started has to be gone by its end."""
    mark, folder = secrets.token_hex(8), tmp_path / "project"
    folder.mkdir()
    shell = Shell(folder, {"RELIT_TEST_SHELL": mark, "XDG_STATE_HOME": str(tmp_path / "state")})
    yield shell
    try:
        support.wait_until(lambda: not support.marked("RELIT_TEST_SHELL", mark), "its processes to end", 20)
    except AssertionError:
        shell("teardown", "--all")
        raise
