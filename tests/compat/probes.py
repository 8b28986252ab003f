"""Small programs with known results. Each goes wrong if something that `_compat` knows by name has changed."""

import functools
import random
import tempfile
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from templates import TemplateError, as_layer, get_variable, make_template, scratch, template, wrap_cell
from templates._compat import roles
from templates._compat.keras import keras_layers, keras_state
from templates._compat.tf import tf_graphs, tf_tracing

Probe = Callable[[], bool]
PROBES: dict[str, Probe] = {}
keras, v1 = tf.keras, tf.compat.v1
KERAS = keras.backend.backend() == "tensorflow"
KERAS_3, KERAS_2 = KERAS and hasattr(keras, "ops"), not hasattr(keras, "ops")


def probe(name: str, applies: bool = True) -> Callable[[Probe], Probe]:
    return lambda function: PROBES.setdefault(name, function) if applies else function


def fresh(function: Callable[..., Any], **options: Any) -> Any:
    return template("probe", **options)(function)


def paths(function: Callable[[], Any]) -> list[str]:
    """The paths of a template of `function` after two calls."""
    model = fresh(function)
    model(), model()
    return list(model.named_variables)


def refuses(words: str, function: Callable[..., Any], *args: Any) -> bool:
    try:
        function(*args)
    except TemplateError as error:
        return words in str(error)
    return False


def one(*_: Any) -> Any:
    return tf.Variable(1.0) + 0.0


@probe("tf.while_loop")
def while_loop() -> bool:
    return len(paths(lambda: tf.while_loop(lambda x: x < 4.0, lambda x: [x + one() + one()], [0.0]))) == 2


@probe("AutoGraph's loops")
def converted_loops() -> bool:
    def loop(make: Any) -> None:
        while False if make else tf.constant(False):
            one()
        for _ in make(2):
            one()

    kinds = (None, tf.ones, tf.range, tf.data.Dataset.range)
    return all(refuses("loop over tensors", fresh(loop).build, make) for make in kinds)


@probe("tf.cond and other branches")
def branches() -> bool:
    def make(value: float) -> Any:
        return tf.Variable(value) + 0.0

    def choose(flag: Any) -> list[Any]:
        arms = [functools.partial(make, value) for value in (1.0, 2.0)]
        chosen = [tf.cond(flag, *arms), tf.switch_case(tf.cast(~flag, tf.int32), arms)]
        return [*chosen, tf_tracing.smart_cond(flag, *arms), make(1.0) if flag else make(2.0)]

    model = fresh(choose)
    model.build(tf.TensorSpec([], tf.bool))
    return [list(map(float, model(tf.constant(flag)))) for flag in (True, False)] == [[1] * 4, [2] * 4]


@probe("tf.nest.map_structure")
def mapping() -> bool:
    model = fresh(lambda items: tf.nest.map_structure(one, items))
    model({"b": 0, "c": 0})
    return refuses("other items or keys", model, {"a": 0, "b": 0})


@probe("a tf.function inside a template")
def inner_function() -> bool:
    # The first call traces twice, since the initial value is an input. Each of the others traces once.
    inner = tf.function(lambda x, _: tf.Variable(x, name="v") + 0.0, autograph=False)
    return len(paths(lambda: (inner(tf.ones([]), 1), inner(1.0, 2), inner.get_concrete_function(1.0, 3)))) == 1


@probe("watching a first call's ops")
def watching() -> bool:
    child = fresh(one)
    (traced := tf.function(child))()
    is_listed = paths(lambda: traced()) == ["probe/Variable"]
    return is_listed and refuses("scratch()", fresh(lambda x: tf.Variable(x + 1)), tf.ones(1))


@probe("writes to a variable")
def writes() -> bool:
    def start() -> Any:
        (first := tf.Variable(1.0)).assign(2.0)
        return tf.Variable(first + 1) + 0

    kinds = (lambda v: v[0].assign(1.0), lambda v: v1.scatter_update(v, [0], [1.0]))
    is_refused = all(refuses("slice", fresh(lambda write: write(tf.Variable([0.0]))), write) for write in kinds)
    return is_refused and float(tf.function(fresh(start), autograph=False)()) == 3


@probe("tf.custom_gradient")
def custom_gradient() -> bool:
    model = fresh(tf.custom_gradient(lambda x: (x * one(), lambda dy, variables: (dy * one(), [dy]))))
    return refuses("custom_gradient", model, 1.0) and refuses("custom_gradient", model.build, tf.ones([]))


@probe("tf.recompute_grad")
def recomputation() -> bool:
    return refuses("recompute_grad", fresh(lambda: tf.recompute_grad(one)(tf.ones(1))))


@probe("the global random generator")
def global_generator() -> bool:
    # Only the name: a call would make the process's generator.
    function = tf.random.get_global_generator
    return roles.role_of(function.__globals__["__name__"], function.__code__.co_name) is roles.Role.BOOKKEEPING


@probe("AutoGraph's conversion")
def conversion() -> bool:
    def choose(x: Any) -> Any:
        return x * tf.Variable(2.0) if x > 0 else x * tf.Variable(3.0)

    model, data = fresh(choose), tf.data.Dataset.from_tensors(1.0)
    traced = tf.function(model, input_signature=[tf.TensorSpec([])])
    results = [traced(-1.0), model(-1.0), model(1.0)]
    data.map(model), data.map(lambda x: model(x))
    return list(map(float, results)) == [-3, -3, 2] and len(model.variables) == 2


@probe("creating variables in a trace")
def creation() -> bool:
    def count(x: Any) -> Any:
        with scratch():
            temporary = tf.Variable(x)
        return tf.Variable(lambda: x).assign_add(1.0) + temporary.assign_add(1.0)

    step = tf.function(fresh(count), autograph=False)
    return [float(step(tf.constant(x))) for x in (1.0, 10.0)] == [4, 14]


@probe("variable scopes")
def variable_scopes() -> bool:
    def scoped() -> None:
        for name, reuse in ((None, None), (None, None), ("a", None), ("a", True)):
            with v1.variable_scope(name, "a_block", reuse=reuse) as scope:
                get_variable("w", [], initializer=tf.ones_initializer())
        with v1.variable_scope(scope):
            tf.Variable(1.0, name="b")

    return paths(scoped) == ["a_block/w", "a_block_1/w", "a/w", "a/b"]


@probe("checkpoints")
def checkpoints() -> bool:
    saved, early, late = fresh(one), fresh(one), fresh(one)
    saved(), early(), saved.variables[0].assign(5.0)
    with tempfile.TemporaryDirectory() as folder:
        file = tf.train.Checkpoint(model=saved).write(f"{folder}/saved")
        for model in (early, late):
            tf.train.Checkpoint(model=model).read(file).expect_partial()
        is_kept = refuses("are waiting", tf.train.Checkpoint(model=late).write, f"{folder}/unbuilt")
        return is_kept and float(early()) == float(late()) == 5


@probe("a Saver's files")
def saver_files() -> bool:
    model: Any = make_template("probe", lambda: get_variable("w", initializer=1.0), create_scope_now_=True)
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{model.variable_scope.name}/w"]
        tf.raw_ops.SaveV2(prefix=f"{folder}/saved", tensor_names=names, shape_and_slices=[""], tensors=[5.0])
        tf.train.Checkpoint(model=model).read(f"{folder}/saved")
        return float(model()) == 5


@probe("the global step")
def global_step() -> bool:
    step = v1.train.get_or_create_global_step()
    return paths(v1.train.get_or_create_global_step) == ["global_step"] and step is v1.train.get_global_step()


@probe("init_from_checkpoint")
def warm_start() -> bool:
    def started(file: str) -> Any:
        variable = get_variable("w", initializer=1.0)
        v1.train.init_from_checkpoint(file, {"w/.ATTRIBUTES/VARIABLE_VALUE": variable})
        return variable

    model = fresh(started)
    with tempfile.TemporaryDirectory() as folder:
        file = tf.train.Checkpoint(w=tf.Variable(5.0)).write(f"{folder}/saved")
        model(file).assign_add(1.0)
        return float(model(file)) == 6


@probe("the regularizers of TF1's layers", KERAS_2)
def layer_regularizers() -> bool:
    class Old(v1.layers.Layer):
        """A TF1 layer with a regularized weight."""

        def build(self, shape: Any) -> None:
            self.add_weight("w", [], initializer=tf.ones_initializer(), regularizer=lambda w: 3 * w)

    model = fresh(lambda: Old(dtype="float32")(tf.ones(1)))
    model(), model()
    return list(map(float, model.losses)) == [3]


@probe("freezing TF1's batch normalization", KERAS_2)
def frozen_statistics() -> bool:
    model, x = fresh(lambda x: v1.layers.BatchNormalization(dtype="float32")(x, training=True)), tf.ones([2, 1])
    model.trainable = False
    return float(model(x)[0, 0]) > 0.9


@probe("compile=True")
def direct_call() -> bool:
    model, x = fresh(lambda x, y: x * one() - y, compile=True), tf.constant(3.0)
    with tf.distribute.OneDeviceStrategy("CPU:0").scope():
        sees_strategy = tf_graphs.plain_eager_device() is None
    results = []
    for _ in range(8):  # After a few quick runs, a graph moves to the calling thread.
        with tf.GradientTape() as tape:
            y = model(x, x)
        results += [model(x, x + 1), model(x, x - 2), *tape.gradient(y, model.variables)]
    return sees_strategy and list(map(float, results)) == [-1, 2, 3] * 8


class Scale(keras.layers.Layer):
    """A layer with a regularized weight that starts at 2, and a loss of its own."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name=name, dtype="float32")

    def build(self, shape: Any) -> None:
        self.w = self.add_weight(name="w", shape=(), initializer="ones", regularizer=keras.regularizers.L2(1.5))
        self.w.assign(2.0)

    def call(self, x: Any) -> Any:
        self.add_loss(tf.reduce_sum(x))
        return x * self.w


class Host(keras.layers.Layer):
    """A layer that calls a function, by default a template."""

    def __init__(self, function: Any = None, **options: Any) -> None:
        super().__init__(**{**options, "dtype": "float32"})
        self.function = function or fresh(lambda x: Scale()(x))

    def call(self, x: Any, training: Any = None) -> Any:
        return self.function(x)


@probe("Keras's names and classes", KERAS)
def names() -> bool:
    kinds = [keras_layers.kind_of(cls) for cls in (keras.metrics.Mean, keras.optimizers.SGD)]
    found = paths(lambda: [Scale(name)(tf.ones(1)) for name in (None, None, "scale_70")])
    return found == ["scale/w", "scale_1/w", "scale_70/w"] and kinds == ["layer", "optimizer"]


@probe("Keras's weights and losses", KERAS)
def weights() -> bool:
    model = fresh(lambda: Scale()(tf.ones(1)))
    in_graph = model.clone()
    model(), model.variables[0].assign(5.0)
    with tf.Graph().as_default():
        in_graph()
        is_right_in_graph = len(in_graph.losses) == 2
    return float(model()[0]) == 5 and list(map(float, model.losses)) == [37.5, 1] and is_right_in_graph


@probe("a template in a Keras layer", KERAS)
def hosting() -> bool:
    host, x, seen = Host(), tf.ones([1, 1]), {}
    model = keras.Model(inputs := keras.Input([1], dtype="float32"), host(inputs))
    Host(lambda x: seen.update(keras_state.training_argument(host.call)) or x)(x, training=True)
    is_right = float(model(x)[0, 0]) == 2 and sorted(map(float, model.losses)) == [1, 6]
    is_right = is_right and len(model.trainable_weights) == 1 and seen == {"training": True}
    return is_right and (KERAS_2 or refuses("stateless_call", model.stateless_call, [1.0], [], x))


@probe("freezing", KERAS)
def freezing() -> bool:
    child, module, inputs = fresh(lambda x: Scale()(x)), tf.Module(), keras.Input([1], dtype="float32")
    parent = fresh(lambda x: child(x) * one())
    model, module.parent = keras.Model(inputs, parent(inputs) + child(inputs)), parent
    model(tf.ones([1, 1]))
    penalties = [float(term) for term in model.losses].count(6)
    child.trainable = False
    if KERAS_2:  # It trains with the flags that it was compiled with.
        model = keras.Model(inputs, parent(inputs))
        model.compile("sgd", "mse", run_eagerly=True)
        model.trainable = False
        model.train_on_batch(tf.ones([1, 1]), tf.zeros([1, 1]))
        is_trained = [float(variable) not in (1, 2) for variable in parent.variables] == [False, True]
        return is_trained and penalties == 1 and not module.trainable_variables
    return (penalties, len(model.trainable_weights), len(module.trainable_variables)) == (1, 1, 1)


@probe("a cell in a Keras model", KERAS)
def cell() -> bool:
    layer = keras.layers.RNN(wrap_cell(lambda x, state: (state * one(), state), state_size=1), dtype="float32")
    return len(keras.Sequential([keras.Input([2, 1], dtype="float32"), layer]).weights) == 1


@probe("Keras's models inside a template", KERAS)
def inner_model() -> bool:
    def run() -> None:
        outer: Host = Host(lambda x: outer.inner(x) * tf.cast(one(), x.dtype))
        outer.inner = Scale()
        keras.Sequential([outer])(tf.ones([1, 1]))

    return sorted(paths(run)) == ["sequential/host/Variable", "sequential/host/scale/w"]


@probe("the outputs of Keras's layers", KERAS)
def layer_outputs() -> bool:
    def run(x: Any) -> Any:
        return tf.vectorized_map(keras.layers.ReLU(dtype="float32"), keras.layers.ReLU(dtype="float32")(x))

    function = tf.function(fresh(run).with_outputs(), autograph=False).get_concrete_function(tf.ones([1, 1]))
    outputs = function.structured_outputs[1]
    is_named = any("/re_lu/" in op.name for op in function.graph.get_operations())
    return is_named and {path: len(found) for path, found in outputs.items()} == {"re_lu": 1}


@probe("the outputs of a cell in a Keras RNN", KERAS)
def cell_outputs() -> bool:
    step = wrap_cell(lambda x, state: (state * one(), state), "step", state_size=1)
    model, x = fresh(lambda x: keras.layers.RNN(step, dtype="float32")(x)), tf.ones([1, 2, 1])
    return "step" not in model.with_outputs()(x)[1]


@probe("Keras's global seed", KERAS_3)
def global_seed() -> bool:
    state = random.getstate()  # Keras draws this thread's first seed from it.
    try:
        return paths(lambda: keras.random.normal([1])) == []
    finally:
        random.setstate(state)


@probe("Keras's stateful RNNs", KERAS_2)
def rnn_state() -> bool:
    options = {"stateful": True, "use_bias": False, "kernel_initializer": "ones", "recurrent_initializer": "ones"}
    model = fresh(lambda: keras.layers.SimpleRNN(1, **options).build(tf.TensorShape([1, 1, 1])))
    model()
    return (len(model.trainable_variables), len(model.variables)) == (2, 3)


@probe("Keras's files", KERAS and hasattr(keras.Model, "get_build_config"))
def files() -> bool:
    class Saved(keras.Model):
        """A model that Keras loads without calling it, since it has a `build`."""

        def build(self, shape: Any) -> None:
            child = fresh(lambda x: x * one())
            self.host = Host(fresh(lambda y: child(y)))
            self.host.build(shape)

        def call(self, x: Any) -> Any:
            return self.host(x)

    model, x = Saved(dtype="float32"), tf.ones([1, 1])
    model(x), model.weights[0].assign(5.0)
    if KERAS_2 and "build_config" not in keras.utils.serialize_keras_object(model):
        return True  # After `disable_v2_behavior()`, Keras 2 cannot load such a model's weights, with or without us.
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/model.keras")
        loaded = keras.models.load_model(f"{folder}/model.keras", {"Saved": Saved})
    return len(loaded.weights) == 1 and float(loaded(x)[0, 0]) == 5


@probe("Keras's configurations", KERAS)
def configurations() -> bool:
    model = keras.Sequential([as_layer(fresh(lambda x: x))])
    return bool(model.get_config()) and refuses("is registered", model.to_json)


@probe("Keras's SavedModels", KERAS_2)
def saved_models() -> bool:
    def two_parts(x: Any) -> Any:
        return template("part")(one)() * one() * x

    keras.utils.get_custom_objects()[f"{__name__}>two_parts"] = two_parts
    net, x = fresh(two_parts), tf.ones([1, 1])
    model = keras.Model(inputs := keras.Input([1], dtype="float32"), as_layer(net)(inputs))
    net.children["part"].trainable = False
    net.variables[0].assign(5.0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder, save_format="tf", save_traces=False)
        loaded = keras.models.load_model(folder, compile=False)
        return float(loaded(x)[0, 0]) == 5 and len(loaded.trainable_weights) == 1
