import pytest
import torch

from fedgen import threads


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Four cores and four threads. The function lets ten seconds pass, with so many cores idle."""
    for name in threads._USERS_CHOICE:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "_STAT", tmp_path / "stat")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(threads, "_free", 4)

    def after(idle):
        ticks = [1000 * (core < idle) for core in range(4)] + [1000]
        threads._STAT.write_text("".join(f"cpu{core} 7 0 7 {one} 0\n" for core, one in enumerate(ticks)))
        now, _ = threads._clocks()
        monkeypatch.setattr(threads, "_last", (now - 10, threads.time.process_time()))

    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield after
    torch.set_num_threads(before)


@pytest.mark.parametrize(("idle", "used"), [(4, 4), (3, 3), (0, 1)])
def test_threads_follow_the_free_cores_and_are_restored(machine, idle, used):
    machine(idle)
    with threads.at_most_threads():
        assert torch.get_num_threads() == used
    assert torch.get_num_threads() == 4


def test_the_users_choice_stands(machine, monkeypatch):
    machine(4)
    torch.set_num_threads(2)
    with threads.at_most_threads():
        assert torch.get_num_threads() == 2
    machine(0)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threads.at_most_threads():
        assert torch.get_num_threads() == 2
