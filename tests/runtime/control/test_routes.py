"""The control links of a job that is too large for all pairs. Its ranks are threads here."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from autopar.errors import RankError
from autopar.runtime.control import job, routes
from autopar.runtime.control.peers import JointCall, Peers
from autopar.runtime.control.routes import Routes


@pytest.mark.parametrize("size", [1, 2, 16, 17, 31, 100, 257, 1000])
def test_a_message_reaches_each_rank_once_over_few_links(size):
    every = [Routes(rank, size) for rank in range(size)]
    assert max(len(each.neighbours) for each in every) <= min(size - 1, 64)
    assert all(rank in every[peer].neighbours for rank, each in enumerate(every) for peer in each.neighbours)
    for author in range(0, size, 1 + size // 40):
        hops = [(author, contact) for contact in every[author].contacts]
        for sender, rank in hops:
            hops += [(rank, target) for target in every[rank].onward[sender]]
        assert sorted([author, *(rank for _, rank in hops)]) == list(range(size))


SIZE = 11


@pytest.fixture
def on_every_rank(monkeypatch):
    own, store = threading.local(), dist.HashStore()
    monkeypatch.setattr(routes, "FAN_OUT", 2)
    monkeypatch.setattr(job, "rank", lambda: own.rank)
    monkeypatch.setattr(job, "world_size", lambda: SIZE)
    monkeypatch.setattr(job, "open_store", lambda timeout: store)
    monkeypatch.setattr(os, "register_at_fork", lambda **_: None)
    ready = threading.Barrier(SIZE, timeout=60)

    def run(work, rank):
        own.rank = rank
        peers = Peers(60)
        ready.wait()
        try:
            return work(peers)
        except RankError as error:
            return str(error)
        finally:
            peers.leave()

    with ThreadPoolExecutor(SIZE) as pool:
        yield lambda work: list(pool.map(run, [work] * SIZE, range(SIZE)))


def test_exchanges_end_well_although_each_rank_leaves_at_once(on_every_rank):
    def work(peers):
        group = range(peers.rank % 3, SIZE, 3)[::-1]
        for step in range(20):
            with JointCall(peers, f"step {step}", 60):
                assert peers.exchange_objects([step, peers.rank], group) == [[step, rank] for rank in group]
                assert peers.exchange(b"", group) == [b""] * len(group)
        with JointCall(peers, "more than a socket holds", 60):
            return [set(body) for body in peers.exchange(bytes([peers.rank]) * 300_000, range(SIZE))]

    assert on_every_rank(work) == [[{rank} for rank in range(SIZE)]] * SIZE


@pytest.mark.parametrize(
    ("failure", "culprit"),
    [*((each, rank) for each in ["exited", "died", "failed", "out of step"] for rank in (0, 4, 10)), ("stalled", 10)],
)
def test_every_rank_is_told_who_failed(on_every_rank, failure, culprit):
    told = threading.Semaphore(0)

    def work(peers):
        if peers.rank != culprit:
            try:
                with JointCall(peers, "step()", 0.2 if failure == "stalled" and peers.rank == 0 else 60):
                    return peers.exchange(b"", range(SIZE))
            finally:
                told.release()
        if failure == "died":
            peers._forget()
        elif failure == "stalled":
            assert all(told.acquire(timeout=60) for _ in range(SIZE - 1))
        elif failure == "failed":
            with pytest.raises(IndexError), JointCall(peers, "step()", 60):
                raise IndexError
        elif failure == "out of step":
            with JointCall(peers, "save()", 60):
                pass

    messages = on_every_rank(work)
    del messages[culprit]
    for message in messages:
        words = f"rank {culprit} save()" if failure == "out of step" else f"rank {culprit} {failure}"
        assert words in " ".join(message.split()), message
