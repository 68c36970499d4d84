"""Which config to try next. A small space is gone through in order, and Optuna chooses in a large one."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

from runner.plan.tuning import SMALL_SPACE, size_of
from runner.tuning.journal import Fields, Knobs, name_of

SUGGESTIONS = 2  # that Optuna may repeat itself in
FAILED = 40.0  # the logarithm of a latency that no kernel has


class Search:
    """No config is given out twice, so a budget that is long enough tries every one."""

    def __init__(self, space: dict[str, list[Any]], seed: int) -> None:
        self.space, self.size = space, size_of(space)
        self._seen: set[str] = set()
        self._timed: list[tuple[float, Knobs]] = []
        self._model = _Model(space, seed) if self.size > SMALL_SPACE else None
        self._random = random.Random(seed)
        self._in_order = (dict(zip(space, values, strict=True)) for values in itertools.product(*space.values()))

    def __contains__(self, knobs: Knobs) -> bool:
        return knobs.keys() == self.space.keys() and all(knobs[name] in self.space[name] for name in knobs)

    def _proposals(self) -> Iterator[Knobs]:
        if self._model:
            yield from (self._model.suggest() for _ in range(SUGGESTIONS))
            # Optuna soon suggests its favourites again and again. Their neighbours are the next most promising.
            for _, knobs in sorted(self._timed, key=lambda pair: pair[0]):
                yield from self._model.neighbours(knobs)
            for _ in range(100):
                yield {name: self._random.choice(values) for name, values in self.space.items()}
        while config := next(self._in_order, None):  # `yield from` would close it once a config is taken
            yield config

    def ask(self) -> Knobs | None:
        """None once the whole space has been given out."""
        if len(self._seen) < self.size:
            for knobs in self._proposals():
                if name_of(knobs) not in self._seen:
                    self._seen.add(name_of(knobs))
                    return knobs
        return None

    def tell(self, knobs: Knobs, fields: Fields) -> None:
        if knobs in self:
            self._seen.add(name_of(knobs))
            self._timed += [(fields["latency_us"], knobs)] if fields["status"] == "pass" else []
            if self._model:
                self._model.learn(knobs, math.log(fields["latency_us"]) if fields["status"] == "pass" else FAILED)


class _Model:
    """Optuna's TPE sampler over each value's place in its list. Numbers have an order, and other values do not."""

    def __init__(self, space: dict[str, list[Any]], seed: int) -> None:
        import optuna  # it takes a second

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._optuna: Any = optuna
        self._ordered = {name for name, values in space.items() if all(type(x) in (int, float) for x in values)}
        self._space = {name: sorted(values) if name in self._ordered else values for name, values in space.items()}
        self._study: Any = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, multivariate=True))
        self.suggest()  # to learn the distributions, whose classes differ between Optuna's releases

    def suggest(self) -> Knobs:
        trial, knobs = self._study.ask(), {}
        for name, values in self._space.items():
            if name in self._ordered:
                knobs[name] = values[trial.suggest_int(name, 0, len(values) - 1)]
            else:
                knobs[name] = values[trial.suggest_categorical(name, list(range(len(values))))]
        self._distributions = trial.distributions
        self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)  # its result, if any, comes through `learn`
        return knobs

    def neighbours(self, knobs: Knobs) -> Iterator[Knobs]:
        """With one knob changed: a number to the next in size, and any other value to any."""
        for name, values in self._space.items():
            place = values.index(knobs[name])
            for value in values[max(place - 1, 0) : place + 2] if name in self._ordered else values:
                yield knobs | {name: value}

    def learn(self, knobs: Knobs, value: float) -> None:
        places = {name: values.index(knobs[name]) for name, values in self._space.items()}
        self._study.add_trial(
            self._optuna.trial.create_trial(params=places, distributions=self._distributions, value=value)
        )
