"""Generated programs, in random sequences of modes, against a model with explicit variables.

`PROGRAMS=2500 SEED=1 pytest tests/test_generated.py -s` runs many more.
"""

import collections
import itertools
import os
import sys

import tensorflow as tf
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st
from programs import Reference, Writer, programs
from support import imported

from templates import TemplateError

flags = st.tuples(st.booleans(), st.booleans())
MODES = {
    "eager": lambda call, *inputs: call(*inputs),
    "function": lambda call, *inputs: tf.function(call)(*inputs),
    "loop": lambda call, x, t: tf.while_loop(lambda i, _: i < 2, lambda i, _: (i + 1, call(x, t)), (0, x))[1],
    "traced_loop": lambda call, *inputs: tf.function(lambda x, t: MODES["loop"](call, x, t))(*inputs),
    "dataset": lambda call, *inputs: next(iter(tf.data.Dataset.from_tensors(inputs).map(call))),
}
steps = st.lists(
    # A mode, whether the Python flags are the first call's, other flags, tensor flags, and what comes before.
    st.tuples(
        st.sampled_from(["eager", "function", *MODES]),
        st.sampled_from([True, True, True, False]),
        flags,
        flags,
        st.sampled_from([None, None, "restore", "reimport"]),
    ),
    min_size=2,
    max_size=4,
)
numbers = itertools.count()


def module_of(folder, text):
    module = imported(folder / f"program{next(numbers)}.py", text)
    return sys.modules.setdefault(module.__name__, module)


class Run:
    def __init__(self, folder, functions, recursive):
        self.folder, self.text = folder, Writer().file(functions, recursive)
        self.module = module_of(folder, self.text)
        self.made, self.calls = [], []
        self.reference = Reference(functions, recursive, self.next_value)

    def next_value(self, key):
        """The template makes a variable exactly when the model meets a new one, so their orders agree."""
        self.new.append(key)
        return float(self.made.pop(0).numpy()[0, 0]) if self.made else float("nan")

    def watch(self, next_creator, **options):
        self.made.append(next_creator(**options))
        return self.made[-1]

    def call(self, mode, p, t):
        model = self.module.model
        with tf.variable_creator_scope(self.watch):
            return float(MODES[mode](lambda x, t: model(x, p, t), tf.constant([[3.0]]), tf.constant(t))[0, 0])

    def expect(self, mode, p, t):
        self.new = []
        return self.reference(3.0, p, t, tracing=mode not in ("eager", "loop"))

    def step(self, mode, p, t):
        """False if the call was rightly refused."""
        try:
            actual = self.call(mode, p, t)
        except TemplateError as error:
            self.expect(mode, p, t)
            assert self.calls and "is new" in str(error) and any(map(is_trainable, self.new)), error
            return False
        expected = self.expect(mode, p, t)
        assert self.made == [], "it made a variable that the model does not have"
        assert actual == expected
        assert not (self.calls and any(is_trainable(key) and is_models(key) for key in self.new)), "rule 5 was not kept"
        self.calls.append((mode, p, t))
        return True

    def round_trip(self, afresh):
        checkpoint = tf.train.Checkpoint(model=self.module.model)
        path = checkpoint.write(str(self.folder / "state"))
        if afresh and len(self.calls) == 1:
            # The same program further down a new file, restored before its first call.
            self.module = module_of(self.folder, "# moved\n\n" + self.text)
            status = tf.train.Checkpoint(model=self.module.model).read(path)
            assert self.call(*self.calls[0]) == self.expect(*self.calls[0])
            self.made.clear()
        else:
            for variable in self.module.model.variables:
                variable.assign([[0.0]])
            status = checkpoint.read(path)
        status.assert_consumed()


def is_trainable(key):
    return key[0] != "captured" and (isinstance(key[1], int) or key[1][-1].form != "state")


def is_models(key):
    """Whether the variable is the model's or an inner template's; a child's first call may come later."""
    owner = key[0]
    return owner == ("model",) or (owner[0] != "child" and is_models(owner))


def test_generated_programs(tmp_path):
    counts = collections.Counter()

    @seed(int(os.environ.get("SEED", "0")))
    @settings(
        max_examples=int(os.environ.get("PROGRAMS", "60")),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(), steps)
    def check(program, steps):
        run = Run(tmp_path, *program)
        note(run.text[run.text.index("captured =") :])
        counts["programs"] += 1
        for mode, same_flags, p, t, before in steps:
            if before and run.calls:
                run.round_trip(afresh=before == "reimport")
                counts["checkpoint round trips"] += 1
            if not run.step(mode, steps[0][2] if same_flags else p, t):
                counts["calls refused by rule 5"] += 1
                break
            counts["calls compared"] += 1

    check()
    print(dict(counts))
    assert counts["calls compared"] > counts["programs"]
