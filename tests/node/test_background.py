import threading

import pytest

from tune_headroom.node.background import Background


def test_a_hung_call_is_made_once_and_holds_nobody_up():
    answer, calls = threading.Event(), []
    background = Background(lambda: calls.append(None) or answer.wait())
    assert [background.result(0.01) for _ in range(3)] == [None] * 3
    assert background.late_by > 0
    answer.set()
    while (result := background.result(0)) is None:
        pass
    background.close()
    assert (result, len(calls), background.late_by) == (True, 1, 0)


def test_an_error_reaches_the_caller():
    background = Background(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        background.result(10)
    background.close()
