from tune_headroom.probes.lag import ReleaseLag


def lags(*readings):
    lag = ReleaseLag()
    return [lag.update(now, room, ours) for now, room, ours in readings]


def test_room_that_goes_missing_as_a_trial_ends_is_credited_for_a_while():
    assert lags((0, 2000, 600), (1, 1600, 0), (2, 1900, 0), (9, 1900, 0)) == [0, 400, 100, 0]


def test_room_that_another_program_takes_is_not():
    assert lags((0, 2000, 600), (1, 1000, 600), (2, 1000, 500)) == [0, 0, 100]
