import pytest
import torch

from autopar.layout import Cut, Mesh, Owners
from autopar.layout.layout import whole
from autopar.runtime.executors import Executor
from autopar.runtime.state.sharded_state import Phase, Sharded, own_shards, place_of, sharded_state

MESH, VALUE = Mesh(tp=2), torch.arange(4.0)
EXECUTOR = Executor(MESH, torch.device("cpu"))
WHOLE, HALVES = (place_of(EXECUTOR, each) for each in (whole(MESH), (Cut(0, Owners.of([(0, 2), (1, 2)])),)))


def from_a_file(value, place):
    return Sharded(EXECUTOR, place.layout, own_shards(value, place.layout, EXECUTOR))


def test_the_value_follows_the_moves():
    state = sharded_state(tensor := VALUE.clone())
    assert state.phase is Phase.PLAIN
    state.restore(from_a_file(VALUE + 1, WHOLE), "w")
    assert state.phase is Phase.LOADED and state.layout_on(MESH) is None
    halves = state.shards(HALVES, EXECUTOR, "w")
    assert state.phase is Phase.SHARDED and state.layout_on(MESH) == HALVES.layout
    state.shards(WHOLE, EXECUTOR, "w")
    halves[1].zero_()
    state.written(HALVES)
    assert state.shards(WHOLE, EXECUTOR, "w")[0].tolist() == [1, 2, 0, 0], "a write outdates the other copy"
    state.restore(from_a_file(VALUE + 2, HALVES), "w")
    assert state.phase is Phase.SHARDED
    state.give_back(EXECUTOR)
    assert state.phase is Phase.PLAIN and tensor.tolist() == [2, 3, 4, 5]


def test_a_process_that_does_not_get_the_value_has_lent_it():
    state, one_rank = sharded_state(tensor := VALUE.clone()), Executor(MESH, torch.device("cpu"))
    del one_rank.comms[1]
    state.shards(place_of(one_rank, WHOLE.layout), one_rank, "w")
    state.give_back(one_rank, rank=0)
    assert state.phase is Phase.LENT and state.is_taken and torch.equal(tensor, VALUE)


def test_illegal_moves_are_our_own_bugs():
    state = sharded_state(_tensor := VALUE.clone())
    with pytest.raises(AssertionError, match=r"written cannot lead from Phase\.PLAIN"):
        state.written(WHOLE)
    state.restore(from_a_file(VALUE, WHOLE), "w")
    with pytest.raises(AssertionError, match="written leaves 0 copies"):
        state.written(HALVES)
