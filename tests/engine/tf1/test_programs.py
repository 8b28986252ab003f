"""Habits of TF1 programs, with TensorFlow's template in a v1 graph as the oracle."""

import copy
import gc

import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, keras, needs_v1_layers, traced, v1
from tensorflow.python.training.moving_averages import assign_moving_average

from templates import TemplateError, make_template, template

both_makers = pytest.mark.parametrize("make", [v1.make_template, make_template])


def weight(name="w", start=1.0, **options):
    return v1.get_variable(name, [], initializer=v1.constant_initializer(start), **options)


@both_makers
def test_each_call_has_its_own_metric_in_a_graph(make):
    with tf.Graph().as_default(), v1.Session() as session:
        model = make("m", lambda x: make("inner", v1.metrics.mean)(x * weight()))
        values, updates = zip(model(1.0), model(100.0), model(7.0))
        session.run([v1.global_variables_initializer(), v1.local_variables_initializer()])
        session.run(updates)
        assert session.run(values) == (1, 100, 7)
        assert [each.name for each in model.local_variables] == ["m/inner/mean/total:0", "m/inner/mean/count:0"]


def test_a_metric_in_a_trace():
    with pytest.raises(TemplateError, match=r"needs a v1 graph.*tf.keras.metrics"):
        tf.function(template(lambda x: v1.metrics.mean(x)[1]))(1.0)
    model, metric = template(lambda x: x * weight()), keras.metrics.Mean()
    step = tf.function(lambda x: metric(model(x)))
    assert_close([step(1.0), step(3.0)], [1, 2])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with tf.Graph().as_default(), v1.Session() as session:
        weight("old/w", 7.0), weight("old/b", 8.0), weight("warm/w", 7.0), weight("warm/b", 8.0)
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(tmp_path_factory.mktemp("saved") / "model"))


MAPS = {
    "a scope": lambda w, b: {"old/": "warm/"},
    "the current scope": lambda w, b: {"old/": v1.get_variable_scope().name + "/"},
    "everything": lambda w, b: {"/": "/"},
    "names": lambda w, b: {"old/w": "warm/w", "old/b": "warm/b"},
    "variables": lambda w, b: {"old/w": w, "old/b": b},
}


def warm(file, kind):
    def body():
        w, b = weight("w"), weight("b")
        v1.train.init_from_checkpoint(file, MAPS[kind](w, b))
        return w + b

    return make_template("warm", body)


@both_orders
@pytest.mark.parametrize("kind", MAPS)
def test_init_from_checkpoint_gives_initial_values_only(first, then, saved, kind):
    model = warm(saved, kind)
    run = tf.function(model) if first is traced else model
    assert_close(run(), 15)
    model.named_variables["w"].assign(2.0)
    twin = copy.deepcopy(model)
    assert_close([run(), then(model)(), model(), then(twin)(), twin(), twin()], [10] * 6)


@pytest.mark.parametrize("kind", MAPS)
def test_init_from_checkpoint_in_a_graph(saved, kind):
    with tf.Graph().as_default(), v1.Session() as session:
        result = warm(saved, kind)()
        session.run(v1.global_variables_initializer())
        assert session.run(result) == 15


@both_modes
def test_a_restore_outranks_init_from_checkpoint(mode, saved, tmp_path):
    trained, restored, loaded = (warm(saved, "a scope") for _ in range(3))
    trained()
    trained.named_variables["w"].assign(2.0)
    tf.train.Checkpoint(model=restored).read(tf.train.Checkpoint(model=trained).write(str(tmp_path / "c")))
    loaded.load({"b": 1.0}, strict=False)
    assert_close([mode(restored)(), mode(loaded)()], [10, 8])


@both_orders
def test_init_from_checkpoint_for_a_child(first, then, saved):
    @template
    def parent():
        child = make_template("child", weight)
        w = child()
        v1.train.init_from_checkpoint(saved, {"old/": child.variable_scope_name})
        return w + weight("head")

    assert_close(first(parent)(), 8)
    parent.named_variables["child/w"].assign(2.0)
    assert_close(then(parent)(), 3)


def test_init_from_checkpoint_after_the_variables_were_used(saved):
    def body():
        result = 2 * weight(regularizer=tf.square)
        v1.train.init_from_checkpoint(saved, {"old/w": "late/w"})
        return result

    model = make_template("late", body)
    with pytest.raises(TemplateError, match=r"before init_from_checkpoint(.|\n)*build"):
        model()
    model.build()
    assert_close(model(), 14)


def test_init_from_checkpoint_under_a_strategy(saved):
    strategy, model = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), warm(saved, "a scope")
    assert_close(strategy.experimental_local_results(strategy.run(model)), [15, 15])
    assert not tf.distribute.has_strategy()


def test_init_from_checkpoint_into_no_variable(saved):
    def body(target):
        w = weight()
        v1.train.init_from_checkpoint(saved, {"old/": target})
        return w

    with pytest.raises(TemplateError, match=r"would load nothing into 'other/'(.|\n)*cold/w"):
        make_template("cold", body)("other/")
    assert_close(make_template("cold", body)("cold/"), 7)


@needs_v1_layers
@both_orders
@pytest.mark.parametrize("base", [keras.layers.Layer, tf.Module])
@pytest.mark.parametrize("now", [False, True])
def test_templates_made_under_the_keras_shim(first, then, base, now):
    class Net(base):
        @v1.keras.utils.track_tf1_style_variables
        def call(self, x):
            with v1.variable_scope("top"):
                made = [make_template("inner", weight, now, start=start) for start in (2.0, 3.0)]
                results = [x * made[0](), x * made[1](), x * made[0]()]
                assert [len(each.variables) for each in made] == [1, 1]
                return [*results, x * v1.get_variable("inner/w", [])]

    net = Net()
    run = net if callable(net) else net.call
    assert_close(first(run)(tf.constant(1.0)), [2, 3, 2, 2])
    for variable in net.trainable_variables:
        variable.assign(variable * 10)
    assert_close([then(run)(tf.constant(1.0)), run(tf.constant(1.0))], [20, 30, 20, 20] * 2)
    assert sorted(each.name for each in net.trainable_variables) == ["top/inner/w:0", "top/inner_1/w:0"]


def test_a_template_made_in_tensorflows():
    outer = v1.make_template("theirs", lambda: make_template("ours", weight)())
    assert outer() is outer() is outer.variables[0]


def enters_its_childs_scope(make):
    child = make("child", weight, create_scope_now_=True)
    with v1.variable_scope(child.variable_scope), v1.variable_scope("part"):
        b = weight("b", 2.0, regularizer=tf.square)
    return child, b + child()


@both_orders
def test_a_childs_scope_entered_again(first, then, tmp_path):
    with tf.Graph().as_default():
        child, _ = v1.make_template("parent", enters_its_childs_scope)(v1.make_template)
        assert [each.name for each in child.variables] == ["parent/child/part/b:0", "parent/child/w:0"]

    def body():
        return enters_its_childs_scope(make_template)[1]

    parent, restored, loaded = template(body), template(body), template(body)
    assert_close([first(parent)(), parent.losses], [3, 4])
    assert list(parent.named_variables) == ["child/part/b", "child/w"]
    child, _ = template(enters_its_childs_scope)(make_template)
    assert list(child.named_variables) == ["part/b", "w"]
    for variable in parent.variables:
        variable.assign(variable * 10)
    tf.train.Checkpoint(model=restored).read(tf.train.Checkpoint(model=parent).write(str(tmp_path / "c")))
    loaded.load(parent)
    assert_close([then(each)() for each in (parent, restored, loaded, copy.deepcopy(parent))], [30] * 4)


@both_orders
def test_the_scope_of_a_child_from_outside(first, then, tmp_path):
    def make():
        child = make_template("child", weight, create_scope_now_=True)

        def body():
            with v1.variable_scope(child.variable_scope):
                b = weight("b", 2.0, regularizer=tf.square)
            return b + child()

        return template(body)

    parent, restored = make(), make()
    assert_close([first(parent)(), parent.losses], [3, 4])
    assert list(parent.named_variables) == ["child/b", "child_1/w"]
    assert list(parent.children["child_1"].named_variables) == ["b", "w"]
    for variable in parent.variables:
        variable.assign(variable * 10)
    tf.train.Checkpoint(model=restored).read(tf.train.Checkpoint(model=parent).write(str(tmp_path / "c")))
    assert_close([then(restored)(), first(restored)(), parent.with_values({"child/b": 1.0})()], [30, 30, 11])


def debiased(x, times=1, turns=0):
    average = weight("average", 0.0, trainable=False, use_resource=True)

    def turn(i, _):
        return i + 1, assign_moving_average(average, x, 0.5) + 0

    if turns:
        return tf.while_loop(lambda i, _: i < turns, turn, (0, 0.0))[1]
    for i in range(times):
        x = assign_moving_average(average, x + i, 0.5) + 0
    return x


@both_orders
@pytest.mark.parametrize("options", [{}, {"times": 2}, {"turns": 2}])
def test_zero_debias(first, then, options, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x, oracle = v1.placeholder(tf.float32, []), v1.make_template("m", debiased)
        result = oracle(x, options.get("times", 1))
        session.run(v1.global_variables_initializer())
        # A v1 graph does not order the updates in a loop, so each turn is a run.
        expected = [
            [session.run(result, {x: value}) for _ in range(options.get("turns", 1))][-1] for value in (4, 1, 9)
        ]
        count = len(oracle.variables)
    model = make_template("m", debiased, **options)
    assert_close([first(model)(4.0), then(model)(1.0)], expected[:2])
    restored = make_template("m", debiased, **options)
    tf.train.Checkpoint(model=restored).read(tf.train.Checkpoint(model=model).write(str(tmp_path / "c")))
    assert_close([model(9.0), first(restored)(9.0)], [expected[2]] * 2)
    assert len(model.variables) == count


def scaled(x, start):
    with v1.variable_scope(None, "dense"):
        return x * weight(start=start, use_resource=True)


def recomputed(x, numbered=False):
    scope = v1.get_variable_scope()

    def block(x, name):
        with v1.variable_scope(scope, reuse=v1.AUTO_REUSE), v1.variable_scope(None if numbered else name, "block"):
            return scaled(x, len(name))

    for name in ("bb", "bbb"):
        x = tf.recompute_grad(lambda x, name=name: block(x, name))(x)
    return x


def gradients(model):
    with tf.GradientTape() as tape:
        y = model(tf.constant(5.0))
    return tape.gradient(y, model.trainable_variables)


@both_orders
def test_recompute_grad_with_reuse(first, then):
    model = template(recomputed)
    outer = template("outer")(lambda: gradients(model))
    assert_close([first(gradients)(model), then(gradients)(model), first(outer)(), then(outer)()], [15, 10] * 4)
    assert len(outer.variables) == 2


@both_orders
def test_recompute_grad_with_a_getter_that_passes_reuse(first, then):
    def getter(getter, **options):
        return getter(**{**options, "reuse": v1.get_variable_scope().reuse})

    def block(x):
        with v1.variable_scope("block", reuse=v1.AUTO_REUSE, custom_getter=getter):
            return scaled(scaled(x, 2), 3)

    model = template("model")(tf.recompute_grad(block))
    assert_close([first(gradients)(model), then(gradients)(model)], [15, 10] * 2)


@both_makers
def test_recompute_grad_in_a_graph(make):
    with tf.Graph().as_default(), v1.Session() as session:
        model = make("m", recomputed)
        found = tf.gradients(model(tf.constant(5.0)), model.trainable_variables)
        session.run(v1.global_variables_initializer())
        assert session.run(found) == [15, 10]


@both_modes
def test_recompute_grad_could_not_find_a_numbered_scope_again(mode):
    with pytest.raises(TemplateError, match=r"is made under tf\.recompute_grad"):
        mode(template(recomputed))(tf.constant(5.0), numbered=True)


@both_modes
def test_the_name_of_a_slot(mode):
    @template
    def step():
        w = weight()
        v1.train.MomentumOptimizer(0.1, 0.9).minimize(lambda: w * w, var_list=[w])

    mode(step)(), step()
    scope = step.variable_scope_name
    assert [each.name for each in step.variables] == [f"{scope}w:0", f"{scope}{scope}w/Momentum:0"]
    assert_close(step.variables, [0.46, 3.4])


@both_modes
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("has_child", [False, True])
def test_slots_are_restored_whatever_number_the_scope_has(mode, is_built, has_child, tmp_path):
    def make():
        model = make_template("model", weight) if has_child else weight

        def step():
            w = model()
            v1.train.MomentumOptimizer(0.1, 0.9).minimize(lambda: w * w, var_list=[w])

        return template(step)

    saved, restored = make(), make()
    mode(saved)()
    if is_built:
        mode(restored)()
    status = tf.train.Checkpoint(m=restored).read(tf.train.Checkpoint(m=saved).write(str(tmp_path / "c")))
    mode(restored)()
    status.assert_consumed()
    assert_close(restored.variables, [0.46, 3.4])


@pytest.fixture
def no_global_step():
    v1.get_default_graph().clear_collection(v1.GraphKeys.GLOBAL_STEP)
    yield
    v1.get_default_graph().clear_collection(v1.GraphKeys.GLOBAL_STEP)


@both_orders
@pytest.mark.parametrize("is_made_outside", [False, True])
def test_there_is_one_global_step(first, then, is_made_outside, no_global_step):
    def count(fails=False):
        step = v1.train.get_or_create_global_step()
        if fails:
            raise KeyError
        return step.assign_add(1) + v1.train.get_or_create_global_step() * 0

    if is_made_outside:
        v1.train.get_or_create_global_step()
    one, other = template(count), template(count)
    with pytest.raises(KeyError):
        first(one)(fails=True)
    assert_close([first(one)(), then(other)(), then(one)()], [1, 2, 3])
    assert list(one.named_variables) == list(other.named_variables) == ["global_step"]
    del one
    gc.collect()
    assert_close([first(other)(), v1.train.get_global_step()], [4, 4])


@both_modes
@pytest.mark.parametrize("name", ["", "net"])
@pytest.mark.parametrize("has_step", [False, True])
def test_a_script_goes_on_with_its_step_and_adams_powers(mode, name, has_step, no_global_step, tmp_path):
    def train(loss, w):
        step = v1.train.get_or_create_global_step()
        return v1.train.AdamOptimizer(0.1).minimize(loss, step, var_list=[w])

    with tf.Graph().as_default(), v1.Session() as session:
        with v1.variable_scope(name):
            w = weight(use_resource=True)
        update = train(w * w, w)
        session.run(v1.global_variables_initializer())
        session.run(update), session.run(update)
        file = v1.train.Saver([each for each in v1.global_variables() if not (name and "/Adam" in each.name)])
        file = file.save(session, str(tmp_path / "model"))
    if has_step:
        v1.train.get_or_create_global_step()
    model = make_template(name, lambda: (lambda w: train(lambda: w * w, w))(weight()) and None)
    model.load(file, strict=not name)
    mode(model)()
    assert_close([model.named_variables[path] for path in ("global_step", "Adam/beta1_power")], [3, 0.9**4])


@both_modes
@pytest.mark.parametrize("kind", ["parts", "name", "scope"])
def test_init_from_checkpoint_into_partitions(mode, kind, tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable("old/e", initializer=[1.0, 2.0, 3.0])
        session.run(v1.global_variables_initializer())
        file = v1.train.Saver().save(session, str(tmp_path / "model"))

    def body():
        e = v1.get_variable("e", [3], partitioner=v1.fixed_size_partitioner(2))
        maps = {"parts": {"old/e": list(e)}, "name": {"old/e": "split/e"}, "scope": {"old/": "split/"}}
        v1.train.init_from_checkpoint(file, maps[kind])
        return tf.convert_to_tensor(e)

    assert_close(mode(make_template("split", body))(), np.array([1, 2, 3]))


def test_var_scope():
    model = template(weight)
    model()
    assert model.var_scope is model.variable_scope


@needs_v1_layers
def test_a_layer_is_the_same_in_a_later_eager_call():
    class Scoped(v1.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight("w", [2], regularizer=tf.reduce_sum)
            with v1.variable_scope("ignored"):
                self.b = self.add_weight("b", [2], trainable=False)

        def call(self, x):
            return x * self.w + self.b

    @template(allow_new=True)
    def model(*names):
        layers = [Scoped(name=name, dtype="float32") for name in names]
        return [(layer(tf.ones(2)), layer.trainable_weights, layer.weights, layer.losses) for layer in layers]

    assert_close(model("a"), model("a"))
    first, second = model("b", "c")
    assert not np.allclose(first[1], second[1])
    assert list(model.named_variables) == ["a/w", "a/b", "b/w", "b/b", "c/w", "c/b"]
    assert len(model.losses) == len(model.trainable_variables) == 3
    assert_close(model("b", "c"), [first, second])
