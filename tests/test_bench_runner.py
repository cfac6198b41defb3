import time
from functools import partial
from pathlib import Path

import pytest

from tools.bench import runner, wall
from tools.bench.jobs import UNTIMED, Job, row


def rival(name):
    yield None
    for turn in range(2):
        yield row(name, "turn", "", turn)
        yield None


def watcher(path):
    while not Path(path).exists():
        time.sleep(0.01)
    yield None
    before = Path(path).stat().st_size
    time.sleep(0.2)
    yield row("ticks", "during a timing", "", Path(path).stat().st_size - before)
    Path(path).with_suffix(".seen").touch()


def ticker(path):
    with open(path, "ab", buffering=0) as file:
        while not Path(path).with_suffix(".seen").exists():
            file.write(b".")
            time.sleep(0.001)
    raise ValueError("the ticker broke")
    yield


def holder(path):
    while not Path(path).exists():
        time.sleep(0.01)
    yield None
    yield row("holder", "", "", Path(path).with_suffix(".started").exists())


def successor(path):
    Path(path).with_suffix(".started").touch()
    yield None
    yield row("successor", "", "", 1)


@pytest.fixture
def isolated(monkeypatch):
    monkeypatch.setattr(runner, "_PRELOADED", [])
    monkeypatch.setattr(runner.os, "environ", dict(runner.os.environ))


@pytest.mark.slow
@pytest.mark.newest
def test_only_the_preamble_runs_while_a_job_waits_for_memory(tmp_path, isolated):
    rows, path = [], tmp_path / "preamble"
    given = {"path": str(path)}
    jobs = [Job(holder, given, 5), Job(successor, given, 4, preamble=partial(Path.touch, path))]
    assert runner.Runner(rows.append, 2, 5, 60).run(jobs) == []
    assert [(each["case"], each["value"]) for each in rows] == [("holder", 0), ("successor", 1)]


@pytest.mark.slow
@pytest.mark.newest
def test_rivals_take_turns_while_the_others_are_paused(tmp_path, isolated, capsys):
    rows, given = [], {"path": str(tmp_path / "ticks")}
    jobs = [Job(ticker, given), Job(watcher, given)]
    jobs += [Job(rival, {"name": name}, gigabytes=9, rivalry="pair") for name in "ab"]
    assert runner.Runner(rows.append, 2, 5, 60).run(jobs) == [jobs[0].name]
    assert [(each["case"], each["value"]) for each in rows] == [
        *zip("abba", (0, 0, 1, 1), strict=True),
        ("ticks", 0),
    ]
    assert "the ticker broke" in capsys.readouterr().out


def lingerer(path):
    yield None
    yield row("lingerer", "", "", 1)
    yield UNTIMED
    Path(path).touch()
    print("fusion-passes: still here", flush=True)
    time.sleep(600)


@pytest.mark.slow
@pytest.mark.newest
def test_untimed_work_holds_up_no_job_and_ends_at_the_deadline(tmp_path, isolated):
    rows, logs, given = [], [], {"path": str(tmp_path / "ticks")}
    jobs = [Job(holder, given, place=1), Job(lingerer, given)]

    def emit(row):
        rows.append(row["case"])
        running.started -= 59 * (row["case"] == "holder")

    running = runner.Runner(emit, 2, 5, 60, logs.append)
    assert running.run(jobs, seconds=60) == [jobs[1].name]
    assert rows == ["lingerer", "holder"] and "stopped" in logs[1] and "still here" in logs[1]


def test_the_sides_of_one_process_take_turns():
    order = []

    def measure(side):
        order.append(side)
        return {"a": 10, "b": 20}[side] + (900 if len(order) < 3 else 0)

    timings = wall.side_by_side(measure, "ab", rounds=5)
    assert "".join(order) == "abbaabbaab"
    assert {side: timing.us for side, timing in timings.items()} == {"a": 10, "b": 20}
