import io

from autopar.runtime.launch.reports import JobFolder, Output


def test_output_comes_in_whole_lines_with_the_last_state_of_a_progress_bar(tmp_path):
    shown = io.StringIO()
    with open(tmp_path / "log", "wb", buffering=0) as log:
        output = Output(3, log.name, shown)
        for piece in [b"hal", b"f\r", b"\n\r10%", b"\r50%", b"\r100%\n\xc3", b"\xa9 unfinished"]:
            log.write(piece)
            output.forward()
        output.close()
    assert shown.getvalue() == "[rank 3] half\n[rank 3] 100%\n[rank 3] é unfinished\n"


def test_first_cause_is_no_echo_even_if_the_echo_came_first(tmp_path):
    folder = JobFolder(tmp_path)
    assert folder.first_cause([None, 0, None, None], needs_result=False) is None
    folder.report(0, "echo", echo=True)
    folder.report(2, "first")
    folder.report(1, "second")
    assert folder.first_cause([1, 1, 1, None], needs_result=False).text == "first"
    assert folder.first_cause([1, 1, 1, -11], needs_result=False).text == "rank 3 was killed by SIGSEGV"
