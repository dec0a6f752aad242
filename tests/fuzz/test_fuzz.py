"""Hypothesis writes training loops. Real ranks have to end as plain PyTorch does, or in a documented stop.

Each time that a program is saved and loaded, it goes on with another strategy, mesh and number of ranks.
"""

import collections
import itertools
import shutil

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from mutants import MUTANTS
from programs import EDITS, LOSSES, MESHES, STRATEGIES, WAYS, WHOLE, Setup, data_ranks, samples
from reference import STOPS, Reference
from servers import Servers
from support import ROOT

# More ranks than cores are slow, and a mesh takes long to set up, so those are drawn less often.
USUAL = list(itertools.product((2, 1, 2, 3, 2, 1, 2), STRATEGIES))
LAYOUTS = st.sampled_from([*USUAL, *USUAL, (4, "ddp"), *itertools.product((2, 2, 4), MESHES)])
PARTS = ("trunk", "head", "branches")
ZEROINGS = ("none", "zeros", "none by hand", "zeros by hand")


def model(at, parts=PARTS):
    return tuple(f"{at}.{part}" for part in parts)


# For each number of models, the ways to hand their parts to optimizers.
OPTIMIZERS = [
    (2, (model(0), model(1))),
    (1, (model(0),)),
    (1, ((*model(0), "loose"),)),
    (1, (model(0, PARTS[1:]),)),  # nobody zeroes the trunk
    (1, (model(0, PARTS[:1]), model(0, PARTS[1:]))),
    (2, (model(0),)),  # a teacher
    (2, ((*model(0), *model(1), "loose"),)),
    (2, ((*model(0), "loose"), (*model(1), "0.trunk"))),  # both step one trunk
    (3, (model(0), model(1), model(2))),
]


class Difference(AssertionError):
    """A program ran to its end, with another result than plain PyTorch's."""


class Loops(RuleBasedStateMachine):
    def __init__(self, servers, mutant, tally):
        super().__init__()
        self.servers, self.mutant, self.tally, self.stints = servers, mutant, tally, []
        self.is_consistent = True

    @initialize(kind=st.sampled_from(OPTIMIZERS), unprepared=st.booleans(), scaled=st.booleans(), layout=LAYOUTS)
    def set_up(self, kind, unprepared, scaled, layout):
        self.setup = Setup(*kind, prepared=not unprepared or len(kind[1]) > 1, scaled=scaled)
        self.reference, self.stints, self.seeds = Reference(self.setup), [(layout, [], [])], itertools.count()
        self.is_replaced = self.has_added_since_step = False

    def do(self, name, **arguments):
        _, operations, expected = self.stints[-1]
        operations.append((name, arguments))
        self.is_consistent = False
        expected.append(getattr(self.reference, name)(**arguments))
        self.is_consistent = True

    def draw_optimizer(self, data):
        return data.draw(st.integers(0, len(self.setup.optimizers) - 1), label="optimizer")

    def draw_models(self, data, least):
        return data.draw(st.lists(st.integers(0, self.setup.models - 1), min_size=least, unique=True), label="models")

    def draw_backward(self, data, hows, uses=None, may_overflow=True):
        how = data.draw(st.sampled_from(hows), label="how")
        # A plain backward weighs the ranks equally, so its batch has to be split evenly.
        size = 12 if how == "plain" else data.draw(st.integers(1, 7), label="size")
        poisoned = may_overflow and self.setup.scaled and how != "plain" and data.draw(st.integers(0, 5)) == 3
        quiet, kind = self.draw_models(data, 0), data.draw(st.sampled_from(list(LOSSES)[: 5 + (how == "mean")]))
        # Without a count, some samples are masked only now and then where that would be a stop.
        masked = may_overflow and how != "plain" and not poisoned and (how != "mean" or not quiet or size == 7)
        batch = {"seed": next(self.seeds) + size, "size": size, "masked": masked, "poisoned": poisoned}
        batch["masked"] &= how != "mean" or (kind != "selected" and bool(samples(**batch)[2].any()))
        return {
            "uses": uses or self.draw_models(data, 1),
            "how": how,
            "quiet": quiet,
            "kind": "by hand" if poisoned or (kind == "class weights" and quiet) else kind,
            "recompute": data.draw(st.sampled_from([None, None, "reentrant", "not reentrant"]), label="recompute"),
            "data": batch,
        }

    def hows(self, data):
        """Mostly those that lead to no stop, since a stop ends the comparison."""
        if data.draw(st.integers(0, 19), label="daring") == 7:
            return ["mean", "number", "plain"]
        reference = self.reference
        is_closed = any(reference.means[each].is_closed for each in reference.trained())
        is_free = not reference.is_counting()
        return ["tensor", "number"] * (not is_closed) + ["mean"] + ["plain"] * is_free

    @rule(data=st.data())
    def backward(self, data, uses=None):
        self.do("backward", **self.draw_backward(data, self.hows(data), uses))
        self.has_added_since_step = True

    @rule(data=st.data(), way=st.sampled_from(list(WAYS)), rows=st.integers(1, 2), extra=st.integers(0, 6))
    def loop(self, data, way, rows, extra):
        """Then, perhaps, go on with data that is from no loader."""
        (size, strategy), _, _ = self.stints[-1]
        optimizer = data.draw(st.none() | st.integers(0, len(self.setup.optimizers) - 1), label="optimizer")
        backward = self.draw_backward(data, [how for how in self.hows(data) if how != "plain"], may_overflow=False)
        batch_size, batch = rows * data_ranks(size, strategy), backward.pop("data")
        batch["size"] = batch_size + extra
        self.do("loop", way=way, batch_size=batch_size, data=batch, optimizer=optimizer, backward=backward)
        if data.draw(st.booleans(), label="goes on"):
            self.do("unloaded", data={"seed": next(self.seeds), "size": 24}, **backward)
        self.has_added_since_step = True

    @rule(data=st.data(), how=st.sampled_from(list(EDITS)))
    def edit(self, data, how, optimizer=None):
        optimizer = self.draw_optimizer(data) if optimizer is None else optimizer
        has_gradients = any(each.grad is not None for each in self.reference.held(optimizer))
        # A gradient that a rank has assigned is its own, so only a linear edit gives one process's result.
        has_gradients &= how in ("factor", "copy") or not self.reference.assigned & set(self.reference.held(optimizer))
        if has_gradients and (not self.reference.local or data.draw(st.integers(0, 9), label="daring") == 7):
            self.do("edit", optimizer=optimizer, how=how)

    @precondition(lambda self: self.stints[-1][0][1] in WHOLE)
    @rule(data=st.data(), add=st.booleans())
    def assign(self, data, add, optimizer=None):
        optimizer = self.draw_optimizer(data) if optimizer is None else optimizer
        if not self.reference.is_finite(optimizer):  # as with GradScaler, an overflow that clipping has seen counts
            return
        reference = self.reference
        may_stop = reference.local or set(reference.held(optimizer)) & reference.filled - reference.stepped
        if may_stop and data.draw(st.integers(0, 9), label="daring") != 7:
            return
        batch = {"seed": next(self.seeds), "size": 12}
        self.do("assign", uses=list(range(self.setup.models)), optimizer=optimizer, add=add, data=batch)
        self.has_added_since_step = True

    @rule(data=st.data(), max_norm=st.sampled_from([0.1, 100]))
    def clip(self, data, max_norm):
        self.do("clip", optimizer=self.draw_optimizer(data), max_norm=max_norm)

    @rule(data=st.data(), how=st.sampled_from(ZEROINGS))
    def zero(self, data, how, optimizer=None):
        optimizer = self.draw_optimizer(data) if optimizer is None else optimizer
        held = self.reference.held(optimizer)
        # By hand, only what has a gradient can be seen to be zeroed.
        is_seen = len(self.setup.optimizers) == self.setup.models == 1 and not self.is_replaced
        if self.reference.is_counting(held) and not (is_seen and self.reference.filled):
            how = how.removesuffix(" by hand")
        self.do("zero", optimizer=optimizer, how=how)

    @rule(data=st.data(), bare=st.booleans(), how=st.sampled_from([*ZEROINGS, None]))
    def step(self, data, bare, how, optimizer=None):
        optimizer = self.draw_optimizer(data) if optimizer is None else optimizer
        self.do("step", optimizer=optimizer, bare=bare and not self.setup.scaled)
        self.has_added_since_step &= bool(self.reference.used - set(self.reference.held(optimizer)))
        if how:
            self.zero(data, how, optimizer)

    @rule(
        data=st.data(),
        source=st.sampled_from(["backward", "assign"]),
        clips=st.sampled_from([None, "clip", *EDITS]),
        how=st.sampled_from(ZEROINGS),
    )
    def train_in_turn(self, data, source, clips, how):
        """The usual loop, which single operations would seldom add up to."""
        for optimizer, parts in enumerate(self.setup.optimizers):
            if source == "assign" and self.stints[-1][0][1] in WHOLE:
                self.assign(data, add=False, optimizer=optimizer)
            else:
                self.backward(data, uses=[int(parts[0][0])])
            if clips == "clip":
                self.do("clip", optimizer=optimizer, max_norm=0.1)
            elif clips:
                self.edit(data, clips, optimizer)
            self.step(data, False, how, optimizer)

    @rule(data=st.data())
    def closure(self, data):
        optimizer = self.draw_optimizer(data)
        if self.reference.is_finite(optimizer):
            hows = [how for how in self.hows(data) if how != "plain"]
            self.do("closure", optimizer=optimizer, backward=self.draw_backward(data, hows, may_overflow=False))
            self.has_added_since_step = True

    @rule(data=st.data(), part=st.sampled_from(PARTS[:2]), frozen=st.booleans())
    def freeze(self, data, part, frozen):
        self.do("freeze", part=f"{self.draw_models(data, 1)[0]}.{part}", frozen=frozen)

    @precondition(lambda self: self.setup.prepared and not self.reference.is_counting())
    @rule(data=st.data(), again=st.booleans())
    def replace(self, data, again):
        at, optimizer = self.draw_models(data, 1)[0], self.draw_optimizer(data)
        if not any(name == "replace" for _, operations, _ in self.stints for name, _ in operations):
            self.do("replace", model=at, optimizer=optimizer, seed=next(self.seeds), again=again)
            self.is_replaced = True

    @precondition(lambda self: not self.is_replaced and not self.reference.is_counting())
    @rule(data=st.data())
    def renew(self, data):
        self.do("renew", optimizer=self.draw_optimizer(data))

    # Gradients that a step has used are left out, so nothing may have been added to them.
    @precondition(lambda self: len(self.stints) < 3 and not (self.reference.used and self.has_added_since_step))
    @rule(layout=st.none() | LAYOUTS)
    def save_and_load(self, layout):
        if not self.reference.used or not any(
            each.grad is not None for each in set(self.reference.trained()) - self.reference.used
        ):
            self.stints.append((layout or self.stints[-1][0], [], []))
            self.reference.resume()

    def teardown(self):
        if self.stints and self.is_consistent:
            shutil.rmtree(f"{self.servers.folder}/run", ignore_errors=True)
            self.tally[self.compare()] += 1

    def compare(self):
        earlier, reference = None, self.reference
        for number, ((size, strategy), operations, expected) in enumerate(self.stints, 1):
            path, is_last = f"{self.servers.folder}/run", number == len(self.stints)
            outcomes = self.servers.run(size, self.mutant, self.setup, strategy, earlier, operations, path, is_last)
            self.tally[f"stints of {strategy} on {size}"] += 1
            where = "\n".join(
                map(str, [self.setup, *(line for layout, lines, _ in self.stints for line in (layout, *lines))])
            )
            stops = [outcome["stop"] for outcome in outcomes if outcome["stop"]]
            if self.mutant and (stops or not outcomes):  # only a difference shows that the comparison can see a fault
                return "programs that ended in a stop"
            assert not any(outcome["warnings"] for outcome in outcomes), f"{outcomes}\n{where}"
            if stops:
                excuses = [excuse for excuse in reference.excused if excuse in stops[0]]
                assert excuses, f"{stops}\n{where}"
                self.tally[f"stops with {excuses[0]!r}"] += 1
                return "programs that ended in a stop"
            for outcome in outcomes:
                for at, (ours, theirs) in enumerate(zip(outcome["results"], expected, strict=True)):
                    if ours != pytest.approx(theirs, abs=1e-9, nan_ok=True):
                        raise Difference(f"{ours}, and not {theirs}, from number {at} of part {number}\n{where}")
            earlier = [*(earlier or ()), *operations]
        for outcome in outcomes:
            try:
                torch.testing.assert_close(outcome["weights"], reference.weights(), rtol=0, atol=1e-9, equal_nan=True)
                assert not self.setup.scaled or outcome["loss_scale"] >= 2 ** (16 - reference.overflows)
            except AssertionError as error:
                raise Difference(f"{error}\n{where}") from None
        return "programs that ended equal"


@pytest.fixture(scope="module")
def servers():
    with Servers() as started:
        yield started


def draw_programs(servers, count, first_seed, mutant=None):
    tally = collections.Counter()
    phases = [Phase.generate] if mutant else [Phase.generate, Phase.shrink]
    options = {"database": None, "deadline": None, "suppress_health_check": list(HealthCheck), "phases": phases}
    run_state_machine_as_test(
        seed(first_seed)(lambda: Loops(servers, mutant, tally)),
        settings=settings(
            max_examples=count,
            stateful_step_count=8,
            report_multiple_bugs=False,
            **options,
        ),
    )
    return tally


@pytest.mark.timeout(0)
def test_every_program_ends_as_in_plain_pytorch_or_in_a_stop(servers, request):
    count, first_seed = request.config.getoption("--programs"), request.config.getoption("--program-seed")
    tally = draw_programs(servers, count, first_seed)
    print(f"\nseed {first_seed}", *(f"{number:6} {what}" for what, number in sorted(tally.items())), sep="\n")
    assert tally["programs that ended equal"] >= 0.7 * count


@pytest.mark.slow
@pytest.mark.timeout(0)
@pytest.mark.parametrize("mutant", MUTANTS)
def test_a_fault_in_the_runtime_is_found(servers, mutant):
    with pytest.raises(Difference):
        draw_programs(servers, 2000, 0, mutant)


@pytest.mark.parametrize("message", STOPS)
def test_the_stops_are_documented(message):
    assert message in " ".join((ROOT / "docs/troubleshooting.md").read_text().split())
