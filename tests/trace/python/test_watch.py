"""The watcher among other trace functions, and its pause."""

import sys
import types

from autopar.trace.python import Watcher


def test_pause_hides_reads_and_nests():
    state = types.SimpleNamespace(hidden=0, seen=0)

    def internals():
        return state.hidden

    def loss():
        with watcher.paused():
            with watcher.paused():
                internals()
            internals()
        return state.seen

    watcher = Watcher(loss)
    with watcher:
        loss()
    guards = watcher.guards()
    state.hidden = 1
    assert guards.changed() is None
    state.seen = 1
    assert guards.changed() == "state.seen changed from 0 to 1"


def test_an_outer_trace_function_keeps_its_events():
    events, scale = [], 1

    def outer(frame, event, argument):
        if frame.f_code is loss.__code__:
            events.append(event)
            return outer

    def loss():
        return scale

    before = sys.gettrace()
    sys.settrace(outer)
    try:
        with Watcher(loss) as watcher:
            loss()
        assert sys.gettrace() is outer
    finally:
        sys.settrace(before)
    assert events == ["call", "line", "return"]
    scale = 2
    assert watcher.guards().changed() == "scale changed from 1 to 2"


def test_a_graph_traced_under_a_breakpoint_is_not_reused():
    before = sys.gettrace()
    with Watcher(len) as watcher:
        sys.settrace(before)
    assert "debugger" in watcher.guards().changed()
