"""What needs no Ray."""

import pytest

import relit
from relit.backends import registry
from tests.support import run_program


def test_options_come_from_pyproject(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.relit]\nbackend = "ray"\n[tool.relit.ray]\nstrategy = "SPREAD"\nresources = {disk = 1}\n'
    )
    monkeypatch.chdir(tmp_path)
    assert registry.choose(None) == relit.Ray(strategy="SPREAD", resources={"disk": 1})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"address": "local"}, "does not start a Ray cluster"),
        ({"address": 6379}, "address must be text"),
        ({"strategy": "SPRED"}, "SPREAD"),
        ({"resources": {"GPU": 1}}, r"Compute\(cpus="),
        ({"resources": {"disk": 0}}, "above 0"),
        ({"shares_files": "no"}, "true or false"),
        ({"silence": "soon"}, "silence"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        relit.Ray(**options)


def test_a_memory_limit_that_cannot_be_enforced_is_refused():
    with pytest.raises(relit.LaunchError, match="memory_limit cannot be enforced"):
        relit.fn(print).to(relit.Compute(gpus=1, memory_limit="1Gi", backend="ray"))


def test_without_ray_a_folder_of_that_name_is_not_taken_for_it(tmp_path):
    (tmp_path / "ray").mkdir()
    (tmp_path / "ray" / "__init__.py").touch()
    program = """
    import relit
    if __name__ == "__main__":
        relit.fn(print).to(relit.Compute(backend="ray"))
    """
    assert "pip install '.[ray]'" in run_program(tmp_path, program, code=1)
