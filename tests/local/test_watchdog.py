import signal

from tests.support import run_program


def test_the_watchdog_ends_a_process_that_is_stuck_with_the_gil_and_no_other(tmp_path):
    source = """
    import ctypes, faulthandler, resource, time
    from relit.system.watchdog import Watchdog

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    watchdog = Watchdog(1)
    with watchdog:
        pass
    time.sleep(1.2)
    print("still here", flush=True)
    with watchdog:
        ctypes.PyDLL(None).sleep(100)
    """
    output = run_program(tmp_path, source, code=-signal.SIGABRT)
    assert output.startswith("still here\nFatal Python error: Aborted")
