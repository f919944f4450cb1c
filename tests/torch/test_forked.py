import os
import time

import psutil
import pytest

from tests.torch.forked import RankFailed, new_group, run_ranks


def sum_twice(start):
    import torch
    import torch.distributed as dist

    total = torch.tensor(start + dist.get_rank())
    dist.all_reduce(total)
    new_group()
    dist.all_reduce(total)
    return os.getpid(), total


def test_ranks_share_a_group_and_are_gone_afterwards():
    results = run_ranks(sum_twice, 2, 10)
    assert [total.item() for _, total in results] == [42, 42]
    assert not any(psutil.pid_exists(pid) for pid, _ in results)


def test_one_rank_failing_ends_the_others():
    with pytest.raises(RankFailed, match=r"(?s)rank 1.*ZeroDivisionError"):
        run_ranks(lambda: 1 / 0 if os.environ["RANK"] == "1" else time.sleep(600), 2, group=False)


def test_a_hang_fails_even_where_ranks_may_die():
    assert run_ranks(lambda: os._exit(3), 1, group=False, may_die=True) == [3]
    with pytest.raises(RankFailed, match=r"deadline|did not finish"):
        run_ranks(lambda: time.sleep(600), 1, timeout=0.2, group=False, may_die=True)
