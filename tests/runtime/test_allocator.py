import pytest

from autopar.runtime import allocator


@pytest.mark.skipif(allocator._malloc_trim is None, reason="needs glibc")
def test_memory_is_handed_back_only_above_the_most_that_was_needed(monkeypatch):
    def task(sizes):
        for memory["resident"], memory["live"] in sizes:
            assert (yield "started") == "result"
        return "returned"

    def trim():
        trims.append(memory["resident"])
        memory["resident"] = memory["live"]

    memory, trims = {}, []
    monkeypatch.setattr(allocator, "SLACK_BYTES", 10)
    monkeypatch.setattr(allocator, "trim", trim)
    monkeypatch.setattr(allocator, "_resident_bytes", lambda: memory["resident"])
    watched = allocator.Trimmer().watched(task([(100, 90), (100, 20), (101, 20), (99, 20)]))
    assert next(watched) == "started"
    with pytest.raises(StopIteration, match="returned"):
        while True:
            watched.send("result")
    assert trims == [100, 101]
