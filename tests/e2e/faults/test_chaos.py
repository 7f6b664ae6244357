from signal import SIGKILL, SIGSTOP, SIGTERM

from tests.e2e.faults.chaos import chaos


def test_a_short_chaos_run(tiny, capfd):
    faults = [("scheduler", SIGKILL), ("target-worker", SIGSTOP), ("router", SIGKILL)]
    outcomes = chaos(tiny[0], 100, [*faults, ("replica", SIGTERM)], [0.1], 0.3)
    assert outcomes["completed"] > 100 and outcomes["hung up"] and outcomes["lost its router"]
    assert "Traceback" not in capfd.readouterr().err
