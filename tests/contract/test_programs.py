"""Whole programs, as users write them: edits, exits and named gangs."""

import secrets
import textwrap

import pytest

from tests.support import run_program, start_program, wait_until

HEAD = """
    import os, pathlib, secrets, signal, sys, time
    import relit

    PROCESS = secrets.token_hex(8)

    def compute(**keywords):
        return relit.Compute(cpus=0.25, **keywords).distribute("spmd", workers=2)
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "requirements.txt").touch()
    return tmp_path


@pytest.fixture
def gone(site):
    before = set(site.leftovers())
    return lambda timeout_s=60: wait_until(
        lambda: set(site.leftovers()) <= before, "the gang to go", timeout_s
    )


def test_an_edit_runs_at_the_next_to_and_not_before(site, project, gone):
    (project / "helper.py").write_text("VALUE = 'old'")
    (project / "settings.json").write_text("{}")
    program = """
    def read(crash=False):
        if crash:
            os._exit(1)
        import helper
        pathlib.Path(f"written-{relit.context().rank}").open("a").write("x")
        beside = (pathlib.Path(__file__).parent / "settings.json").read_text()
        return helper.VALUE, beside, pathlib.Path(f"written-{relit.context().rank}").read_text()

    if __name__ == "__main__":
        remote = relit.fn(read).to(compute())
        workers = remote.compute.pod_names()
        pathlib.Path("helper.py").write_text("VALUE = 'new'")
        try:
            remote(crash=True)
        except relit.WorkerLost:
            print("replaced ranks:", remote())
        again = relit.fn(read).to(compute())
        print("after to:", again(), "older handle:", remote()[0][0])
        print("same workers:", again.compute.pod_names() == workers)
    """
    output = run_program(project, HEAD + program, env=site.environment)
    assert f"replaced ranks: {[('old', '{}', 'x')] * 2}" in output
    assert f"after to: {[('new', '{}', 'xx')] * 2} older handle: new" in output
    assert "same workers: True" in output
    gone()


def test_a_named_gang_outlives_its_program_with_its_state_and_its_call(site, project, gone):
    name = f"kept-{secrets.token_hex(3)}"
    (project / "model.py").write_text(
        textwrap.dedent("""
        import time

        class Model:
            steps, may_finish = 0, False

            def train(self):
                print("training", flush=True)
                while not self.may_finish:
                    time.sleep(0.01)
                self.steps += 1
                return self.steps

            def finish(self):
                self.may_finish = True
        """)
    )
    first = f"""
    from model import Model
    relit.cls(Model, name="{name}").to(compute(inactivity_ttl="5m")).train()
    """
    with start_program(project, HEAD + first, env=site.environment) as program:
        try:
            seen = [
                line
                for line in iter(program.stdout.readline, "")
                if "training" in line and not program.kill()
            ]
        finally:
            program.kill()
    assert seen
    second = f"""
    from model import Model
    remote = relit.cls(name="{name}")
    try:
        remote.finish()
        print("left behind:", remote.pending_result(), "next:", remote.train())
        print("untouched:", relit.cls(Model, name="{name}").to(compute(), get_if_exists=True).train())
        workers = remote.compute.pod_names()
        rebuilt = relit.cls(Model, name="{name}").to(compute())
        rebuilt.finish()
        print("rebuilt:", rebuilt.train(), rebuilt.compute.pod_names() == workers)
    finally:
        remote.teardown()
    try:
        relit.Cls.from_name("{name}")
    except ValueError as error:
        print(error)
    """
    output = run_program(project, HEAD + second, env=site.environment)
    assert "left behind: [1, 1] next: [2, 2]" in output
    assert "untouched: [3, 3]" in output
    assert "rebuilt: [1, 1] True" in output
    assert f"no running gang with {name}" in output
    gone()


def test_inactivity_ends_a_gang_with_no_client_and_a_running_call_is_not_inactivity(site, project, gone):
    program = """
    def nap():
        time.sleep(3)
        return "woke"

    if __name__ == "__main__":
        print(relit.fn(nap).to(compute(inactivity_ttl="2s"))())
    """
    assert "['woke', 'woke']" in run_program(project, HEAD + program, env=site.environment)
    gone(120)


def test_a_module_that_fails_on_import_is_raised_by_to_and_leaves_nothing(site, project, gone):
    program = """
    if "RANK" in os.environ:
        import a_package_that_workers_lack

    def train():
        pass

    if __name__ == "__main__":
        try:
            relit.fn(train).to(compute())
        except ModuleNotFoundError as error:
            print("missing:", error.name, isinstance(error, relit.RemoteError))
    """
    assert "missing: a_package_that_workers_lack True" in run_program(
        project, HEAD + program, env=site.environment
    )
    gone()


def test_a_package_that_has_its_own_requirements_file_is_still_a_package(site, project, gone):
    (project / "models").mkdir()
    (project / "models/requirements.txt").touch()
    (project / "models/small.py").write_text("def name():\n    return __name__\n")
    program = """
    from models import small

    if __name__ == "__main__":
        print(relit.fn(small.name).to(compute())())
    """
    assert str(["models.small"] * 2) in run_program(project, HEAD + program, env=site.environment)
    gone()
