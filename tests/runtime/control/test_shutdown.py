from autopar.runtime.control.shutdown import before_shutdown, run_callbacks


def test_callbacks_run_once_and_keep_no_object_alive():
    ran = []

    class Graph:
        def free(self):
            ran.append(self)

    kept = Graph()
    before_shutdown(kept.free)
    before_shutdown(Graph().free)
    before_shutdown(lambda: ran.append("function"))
    run_callbacks()
    run_callbacks()
    assert ran == ["function", kept]
