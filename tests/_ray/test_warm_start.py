from types import SimpleNamespace

from ray import tune

from tune_headroom._ray.tune import warm_start


def test_sweeps_match_by_their_trainable_and_their_whole_space(monkeypatch):
    def identity(name="train", keys=("x",), **space):
        monkeypatch.setattr(warm_start, "argument_of_run", lambda _: {"model": space})
        return warm_start.identity_of(SimpleNamespace(trainable_name=name, config=keys))

    def all_different():
        domains = [tune.uniform(1, 2), tune.uniform(1, 3), tune.loguniform(1, 2), 1, 2]
        domains += [tune.choice([1, 2]), tune.choice([1, 3]), tune.grid_search([1, 2])]
        domains += [tune.sample_from(lambda _: 1), tune.qrandint(1, 9, 2), tune.randn()]
        return [
            identity(),
            identity("other"),
            identity(keys="y"),
            *(identity(x=x) for x in domains),
        ]

    first, again = all_different(), all_different()
    assert first == again
    assert len(set(first)) == len(first)
