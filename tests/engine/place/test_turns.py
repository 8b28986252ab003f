"""Rule 3: the turns of a Python loop, and the arms of a branch, each keep their own variables."""

import collections
import dataclasses
import functools
import sys
import types
import weakref

import pytest
import tensorflow as tf
from support import assert_close, both_modes, both_orders, keras, traced, v1

from templates import TemplateError, get_variable, make_template, once, scope, template

X = tf.ones([1, 1])
START = {"a": 2.0, "b": 3.0, "c": 5.0}


def variable(start):
    return tf.Variable(lambda: start) + 0


def layer(start):
    return keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(start))(X)[0, 0]


def child(start):
    return make_template("child", variable)(start)


def kept(start):
    return once(lambda: tf.Variable(start)) + 0


def scoped(start):
    with v1.variable_scope(None, default_name="block"):
        return get_variable("w", initializer=start) + 0


every_kind = pytest.mark.parametrize("make", [variable, layer, child, kept, scoped])


@both_orders
@every_kind
def test_a_skipped_turn(first, then, make):
    @template
    def model(depths):
        total = 0.0
        for depth in range(3):
            if depths[depth]:
                total += make(10.0**depth)
        return total

    assert_close([first(model)([1, 1, 1]), then(model)([0, 1, 1]), model([1, 0, 1])], [111, 110, 101])


def over_strings(starts):
    found = {}
    for key in list(starts):
        found[key] = variable(starts[key])
    return found


def over_items(starts):
    return {key: variable(start) for key, start in starts.items()}


def over_values(starts):
    return dict(zip(starts, [variable(start) for start in starts.values()]))


def over_integers(starts):
    return {chr(code): variable(starts[chr(code)]) for code in map(ord, starts)}


def over_enumerate(starts):
    return {key: variable(START[key]) for index, key in enumerate("abc") if key in starts}


@both_orders
@pytest.mark.parametrize("body", [over_strings, over_items, over_values, over_integers, over_enumerate])
def test_fewer_keys_in_another_order(first, then, body):
    model = template(body)
    assert_close(first(model)(START), START)
    assert_close(then(model)({"c": 0.0, "a": 1.0}), {"c": 5.0, "a": 2.0})
    assert len(model.variables) == 3


@both_orders
def test_keywords_in_another_order(first, then):
    model = template("model")(lambda **starts: {key: layer(start) for key, start in starts.items()})
    assert_close([first(model)(z=2.0, a=3.0), then(model)(a=0.0, z=0.0)], [{"z": 2, "a": 3}] * 2)
    assert_close(tf.function(model)(z=0.0, a=0.0), {"z": 2, "a": 3})


@both_modes
def test_an_unseen_key_is_new(mode):
    model = template(over_items)
    model({"a": 2.0})
    with pytest.raises(TemplateError, match="is new"):
        mode(model)({"b": 3.0})


@both_orders
def test_nested_loops(first, then):
    @template
    def model(rows, columns):
        return [variable(10.0 * row + column) for row in rows for column in columns]

    first(model)([1, 2], [3, 4])
    assert_close(then(model)([2], [4, 3]), [24, 23])


@both_orders
def test_stopping_early(first, then):
    @template
    def model(limit):
        found = []
        for start in (0.5, 1.5, 2.5):
            if start > limit:
                break
            found.append(variable(start))
        return found

    assert_close([first(model)(9), then(model)(2)], [0.5, 1.5, 2.5, 0.5, 1.5])


@both_orders
def test_a_while_loop_with_a_counter(first, then):
    @template
    def model(depth):
        found, i = [], 0
        while i < depth:
            found.append(variable(i + 1.0))
            i += 1
        return found

    assert_close([first(model)(3), then(model)(2)], [1, 2, 3, 1, 2])


@both_orders
def test_fewer_turns_that_look_alike(first, then):
    model = template("model")(lambda starts: list(map(variable, starts)))
    assert_close([first(model)([2.0, 3.0]), then(model)([0.0, 0.0])], [2, 3, 2, 3])
    with pytest.raises(TemplateError, match="cannot tell which were meant"):
        then(model)([3.0])


@every_kind
def test_the_arms_of_a_switch(make):
    @template
    def model(index):
        return tf.switch_case(index, {arm: functools.partial(make, arm + 2.0) for arm in range(3)})

    model.build(tf.TensorSpec([], tf.int32))
    indices, graph = tf.constant([2, 0, 1]), tf.function(model)
    assert_close([[model(i) for i in indices], [graph(i) for i in indices]], [4, 2, 3] * 2)


@pytest.mark.parametrize("make", [variable, scoped])
def test_the_arms_of_a_cond_in_a_loop(make):
    @template
    def model(flags):
        arms = functools.partial(make, 2.0), functools.partial(make, 3.0)
        return [tf.cond(flags[i], *arms) for i in range(2)]

    flags = tf.constant([False, True])
    model.build(flags)
    assert_close([model(flags), tf.function(model)(~flags)], [3, 2, 2, 3])
    assert len(model.variables) == 4


@both_orders
def test_a_generator_helper_that_is_used_twice(first, then):
    def pair(start):
        for i in range(2):
            yield variable(start + i)

    @template
    def model(with_left):
        left = list(pair(2.0)) if with_left else []
        return left + [value for value in pair(7.0)]

    assert_close([first(model)(True), then(model)(False)], [2, 3, 7, 8, 7, 8])


@both_orders
@pytest.mark.parametrize("make", [variable, layer, kept, scoped])
def test_a_shorter_list_of_objects_under_a_test(first, then, make):
    def head(start):
        if start is None:
            return 0.0
        return make(start)

    model = template("model")(lambda starts: [head(start) for start in starts])
    assert_close([first(model)([2.0, 3.0]), then(model)([None, 3.0])], [[2, 3], [0, 3]])
    with pytest.raises(TemplateError, match="cannot tell which were meant"):
        then(model)([3.0])


@dataclasses.dataclass(frozen=True)
class Task:
    name: str


@both_orders
@pytest.mark.parametrize("record", [Task, dict, types.SimpleNamespace, collections.namedtuple("Row", "name")])
def test_records_are_known_by_their_names(first, then, record):
    @template
    def model(names):
        tasks = [record(name=name) for name in names]
        return [variable(START[task["name"] if record is dict else task.name]) for task in tasks]

    assert_close([*first(model)("abc"), *then(model)("cba"), *model("b")], [2, 3, 5, 5, 3, 2, 3])


@both_orders
def test_enumerate_over_integers(first, then):
    model = template("model")(lambda ids: [variable(10.0**id_) for _, id_ in enumerate(ids)])
    assert_close([*first(model)([0, 1, 2]), *then(model)([0, 1])], [1, 10, 100, 1, 10])
    with pytest.raises(TemplateError, match="cannot tell which were meant"):
        then(model)([2])


def experts_by_enumerate(make, ids):
    found = []
    for _, id_ in enumerate(ids):
        with scope(f"expert_{id_}"):
            found.append(make(10.0**id_))
    return found


def experts_by_index(make, ids):
    found = []
    for i in range(len(ids)):
        with scope(f"expert_{ids[i]}"):
            found.append(make(10.0 ** ids[i]))
    return found


@both_orders
@every_kind
@pytest.mark.parametrize("body", [experts_by_enumerate, experts_by_index])
def test_a_scope_for_each_turn_counts_before_the_index(first, then, make, body):
    model = template("model")(lambda ids: body(make, ids))
    assert_close(first(model)([0, 1, 2]), [1, 10, 100])
    for each in model.variables:
        each.assign(2 * each)
    assert_close([*then(model)([2]), *model([1, 0]), *then(model)([2, 1, 0])], [200, 20, 2, 200, 20, 2])


def test_a_scope_around_a_loop_does_not_stand_for_its_turns():
    @template
    def model(start):
        with scope("net"):
            return [variable(2.0) for _ in range(start, start + 1)] + [variable(3.0) for i in range(start, start + 1)]

    model(0)
    with pytest.raises(TemplateError, match="is new"):
        model(1)


def named_variable(start, name):
    return tf.Variable(lambda: start, name=name) + 0


def named_layer(start, name):
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(start), name=name)
    return dense(X)[0, 0]


@both_orders
@pytest.mark.parametrize("make", [named_variable, named_layer])
def test_one_name_for_all_turns_does_not_tell_them_apart(first, then, make):
    starts = [2.0, 3.0, 5.0]
    model = template("model")(lambda *skipped: [make(start, "w") for start in starts if start not in skipped])
    assert_close([first(model)(), then(model)(2.0), then(model)(3.0)], [2, 3, 5, 3, 5, 2, 5])
    model = model.clone()
    first(model)(2.0)
    with pytest.raises(TemplateError, match="is new"):
        then(model)(3.0)


@both_orders
@pytest.mark.parametrize("make", [named_variable, named_layer])
def test_a_name_for_each_turn_holds_when_the_list_changes(first, then, make):
    @template
    def model(*starts):
        return [make(start, f"w{start:.0f}") for start in starts if start > 0]

    assert_close([first(model)(2.0, 3.0, 5.0), then(model)(5.0, 2.0)], [2, 3, 5, 5, 2])


@both_orders
def test_one_scope_for_all_turns_does_not_tell_them_apart(first, then):
    def block(start, name):
        with scope(name):
            return variable(start)

    make, starts = block, [2.0, 3.0, 5.0]
    model = template("model")(lambda skipped: [make(start, "block") for start in starts if start != skipped])
    assert_close(first(model)(2.0), [3, 5])
    with pytest.raises(TemplateError, match="is new"):
        then(model)(3.0)


@both_orders
def test_a_name_reaches_a_scope_through_a_decorator_and_a_closure(first, then):
    def logged(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    @logged
    def block(start, name):
        def inner():
            with scope(name):
                return variable(start)

        return inner()

    model = template("model")(lambda *starts: [block(start, f"b{start:.0f}") for start in starts if start > 0])
    assert_close([first(model)(2.0, 3.0, 5.0), then(model)(5.0, 2.0)], [2, 3, 5, 5, 2])


@both_orders
@pytest.mark.parametrize("make", [named_variable, named_layer])
def test_a_name_that_several_items_have_does_not_tell_them_apart(first, then, make):
    starts = [2.0, 3.0, 5.0, 17.0]

    @template
    def model(skipped):
        return [make(start, "small" if start < 9 else "large") for start in starts if start != skipped]

    assert_close([first(model)(2.0), then(model)(2.0)], [3, 5, 17] * 2)
    with pytest.raises(TemplateError, match="has made 'small' already"):
        then(model)(3.0)


def inner_loop_of_the_same_name(skip):
    found = []
    for i in range(3):
        if i in skip:
            continue
        base = 10.0 * i
        for i in range(2):
            found.append(variable(base + i))
    return found


def comprehension_of_the_same_name(skip):
    found = []
    for i in [block for block in range(3) if block not in skip]:
        base = 10.0 * i
        found += [variable(base + i) for i in range(2)]
    return found


@both_orders
@pytest.mark.parametrize("body", [inner_loop_of_the_same_name, comprehension_of_the_same_name])
def test_a_name_that_is_bound_again_says_nothing_of_the_turn(first, then, body):
    model = template(body)
    assert_close([first(model)([]), then(model)([])], [0, 1, 10, 11, 20, 21] * 2)
    with pytest.raises(TemplateError, match="cannot tell which were meant"):
        then(model)([0])


@both_orders
@pytest.mark.parametrize("make", [variable, layer, child])
@pytest.mark.parametrize("sizes", [[1, 1, 1], [0.5, 0.5, 0.5]])
def test_zip_with_other_flags(first, then, make, sizes):
    model = template("model")(lambda flags: [make(2.0) * size for size, flag in zip(sizes, flags) if flag])
    assert_close(first(model)([True, True, False]), then(model)([True, True, False]))
    with pytest.raises(TemplateError, match="other items or keys"):
        then(model)([True, False, True])


@both_orders
def test_zip_of_keys_with_other_flags(first, then):
    model = template("model")(lambda keys, flags: [variable(START[key]) for key, flag in zip(keys, flags) if flag])
    assert_close([first(model)("abc", [1.0] * 3), then(model)("cba", [1.0, 0.0, 1.0])], [2, 3, 5, 5, 2])


@both_orders
@pytest.mark.parametrize("make", [variable, layer])
def test_map_structure_over_other_keys(first, then, make):
    model = template("model")(lambda starts: tf.nest.map_structure(make, starts))
    assert_close([first(model)({"b": 2.0, "c": 3.0}), then(model)({"c": 0.0, "b": 0.0})], [2, 3, 2, 3])
    with pytest.raises(TemplateError, match="other items or keys"):
        then(model)({"a": 0.0, "b": 0.0})


@both_modes
def test_the_dict_from_locals_is_left_alone(mode):
    if mode is traced and sys.version_info >= (3, 13):
        pytest.skip("from Python 3.13 on, AutoGraph's locals() has no dict of its own")

    @template
    def model(units=8):
        settings = locals()
        for _ in range(2):
            units //= 2
            layer(1.0), variable(1.0)
        return settings["units"]

    assert_close([mode(model)(), model()], [8, 8])


def test_a_deleted_tensor_is_freed():
    @template
    def model():
        reference = weakref.ref(large := tf.ones(3))
        for _ in range(2):
            variable(1.0)
        del large
        return reference() is None

    assert model() and model()
