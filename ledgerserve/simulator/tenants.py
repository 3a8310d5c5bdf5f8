"""Competing tenants under the real memory policy. A seed decides their sizes, their load and their faults."""

import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ledgerserve.controller.memory_policy import Decision, Move, Policy, TenantView
from ledgerserve.simulator.violation import require

_TICK_S, _LOAD_S, _LONGEST_S, _STRANDED_S = 0.1, 0.3, 1.0, 2.0
_CLIENTS = 4  # Of each tenant. Each has one request at a time.
_BUSY_S = 90.0


@dataclass(eq=False)
class _Request:
    size: int
    left_s: float
    came_s: float


@dataclass
class _Model:
    weight: int
    step: int
    largest: int
    rate: float  # The chance of a request in a tick, during a burst.
    restless: bool  # Its burst never ends.
    held: int = 0
    cached: int = 0
    bursting: bool = False
    stranded_until_s: float = 0.0
    woke_s: float = 0.0
    used_s: float = 0.0
    outside: list[_Request] = field(default_factory=list)
    inside: list[_Request] = field(default_factory=list)

    @property
    def running(self) -> list[_Request]:
        running, room = [], self.held - self.weight
        for request in self.inside:
            if (room := room - request.size) >= 0:
                running.append(request)
        return running

    @property
    def floor(self) -> int:
        return self.weight + max(sum(r.size for r in self.running), *(r.size for r in self.inside), 1)

    def view(self, now_s: float) -> TenantView:
        unfit = [request for request in self.outside if self.weight + request.size > self.held]
        return TenantView(
            weight_bytes=self.weight,
            step_bytes=self.step,
            held_bytes=self.held,
            floor_bytes=self.floor,
            busy=bool(self.inside),
            needed_bytes=max(self.floor, *(self.weight + request.size for request in unfit)) if unfit else 0,
            waiting_s=unfit[0].came_s if unfit else 0.0,
            wanted_bytes=self.weight + self.cached + sum(r.size for r in self.inside) if self.inside else 0,
            queueing=len(self.running) < len(self.inside),
            stranded=now_s < self.stranded_until_s,
            woke_s=self.woke_s,
            used_s=self.used_s,
        )


def run_tenants(seed: int, plant: Callable[[Policy], Policy] = lambda policy: policy) -> Counter[str]:
    """Raises Violation if a rule is broken. Counts what happened. `plant` lets a test put a bug in the policy."""
    return _World(random.Random(seed), plant).run()


class _World:
    def __init__(self, rng: random.Random, plant: Callable[[Policy], Policy]) -> None:
        weights = [rng.randint(100, 1000) for _ in range(rng.randint(2, 5))]
        self._least = max(weights) + 100
        self._most = budget = rng.randint(self._least, 2 * sum(weights) + 100)
        self._rules = Policy(budget, rng.choice((0.2, 1.0, 4.0)), rng.choice((None, None, 3.0)))
        self._models = [
            _Model(w, (budget - w) // 16, rng.randint(1, self._least - w), rng.uniform(0.1, 1), rng.random() < 0.3)
            for w in weights
        ]
        self._rng, self._plant, self._now_s, self._seen = rng, plant, 0.0, Counter[str]()
        self._faults = rng.choice((0, 0, 3))
        turn_s = self._rules.dwell_s + _CLIENTS * (_LONGEST_S + _TICK_S) + _LOAD_S
        self._longest_wait_s = (len(weights) + 1) * turn_s + self._faults * _STRANDED_S

    def run(self) -> Counter[str]:
        while self._now_s < _BUSY_S or any(model.inside or model.outside for model in self._models):
            self._now_s += _TICK_S
            for model in self._models:
                self._serve(model)
            if self._rng.random() < 0.005:
                self._set_budget(self._rng.randint(self._least, self._most))
            views = [model.view(self._now_s) for model in self._models]
            decision = self._plant(self._rules).decide(views, self._now_s)
            self._judge(views, decision)
            if all(map(self._give, decision.gives)) and decision.grant:
                self._grant(decision.grant)
            for index, model in enumerate(self._models):
                self._let_in(model, draining=index in decision.draining)
        return self._seen

    def _serve(self, model: _Model) -> None:
        rng = self._rng
        for request in model.running:
            request.left_s -= _TICK_S
            if request.left_s <= 0:
                model.inside.remove(request)
                model.cached, model.used_s = min(model.cached + request.size, model.held - model.weight), self._now_s
                self._seen["served"] += 1
        model.bursting ^= rng.random() < (0.03 if model.bursting else 0.01)
        asks = self._now_s < _BUSY_S and (model.restless or (model.bursting and rng.random() < model.rate))
        if asks and len(model.inside) + len(model.outside) < _CLIENTS:
            model.outside.append(_Request(rng.randint(1, model.largest), rng.uniform(0, _LONGEST_S), self._now_s))

    def _let_in(self, model: _Model, *, draining: bool) -> None:
        self._seen["drains"] += draining
        for request in list(model.outside):
            require(self._now_s - request.came_s <= self._longest_wait_s, "no tenant starves")
            if not draining and model.weight + request.size <= model.held:
                model.outside.remove(request)
                model.inside.append(request)
                model.used_s = self._now_s

    def _judge(self, views: list[TenantView], decision: Decision) -> None:
        sleepers = [views[move.tenant] for move in decision.gives if not move.to_bytes]
        if decision.grant is None:
            idle_s = self._rules.idle_s
            unused = [view for view in sleepers if idle_s and self._now_s - view.used_s >= idle_s]
            require(len(unused) == len(decision.gives), "a refused ask moves nothing")
            self._seen["idle sleeps"] += len(unused)
            self._seen["refusals"] += any(view.needed_bytes for view in views)
            return
        asker, granted = views[decision.grant.tenant], decision.grant.to_bytes
        require(not asker.stranded, "a stranded tenant gets nothing")
        require(all(self._now_s - view.woke_s >= self._rules.dwell_s for view in sleepers), "a tenant has its dwell")
        if granted == asker.needed_bytes:
            spare = self._rules.budget_bytes - sum(view.held_bytes for view in views)
            spare += sum(v.held_bytes - v.least_bytes for v in views if v is not asker and not v.stranded)
            require(not sleepers or spare < granted - asker.held_bytes, "caches go before weights")
        else:
            steps, rest = divmod(granted - asker.held_bytes, asker.step_bytes)
            require(asker.held_bytes and steps > 0 and not rest, "an ask is granted whole, never smaller")
            self._seen["growths"] += 1

    def _give(self, move: Move) -> bool:
        model = self._models[move.tenant]
        require(self._now_s >= model.stranded_until_s, "a stranded tenant is not counted on")
        require(move.to_bytes >= model.floor or not (move.to_bytes or model.inside), "accepted requests keep room")
        if self._faults and self._rng.random() < 0.1:
            self._faults -= 1
            model.stranded_until_s = self._now_s + _STRANDED_S
            self._seen["strandings"] += 1
            return False
        model.held, model.cached = move.to_bytes, min(model.cached, max(move.to_bytes - model.weight, 0))
        self._seen["shrinks" if move.to_bytes else "sleeps"] += 1
        return True

    def _grant(self, move: Move) -> None:
        model = self._models[move.tenant]
        if not model.held:
            model.woke_s = self._now_s = self._now_s + _LOAD_S
            self._seen["wakes"] += 1
        model.held = move.to_bytes
        self._check_budget()

    def _set_budget(self, budget: int) -> None:
        rules = replace(self._rules, budget_bytes=budget)
        gives = self._plant(rules).reclaim([model.view(self._now_s) for model in self._models])
        if gives is not None and all(map(self._give, gives)):
            self._rules = rules
            self._seen["budgets lowered"] += bool(gives)
            self._check_budget()

    def _check_budget(self) -> None:
        require(sum(model.held for model in self._models) <= self._rules.budget_bytes, "the budget holds")
