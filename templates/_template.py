"""The `Template` class."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import tensorflow as tf

from . import _copying
from ._children import Inner, ModuleView, children_of
from ._compat.keras import keras_files
from ._compat.tf import tf_checkpoints, tf_graphs, tf_tracing, tf_variables
from ._compat.tf.tf_recomputation import may_be_running as may_be_recomputed
from ._copies import cloning
from ._copies.stand_ins import listing_store, meant
from ._engine.call import running
from ._engine.ownership.children import store_for
from ._engine.run import run
from ._errors import TemplateError, refusal
from ._frames.sites import remember_source
from ._inspect import summary
from ._keras import freezing
from ._keras.keras_inputs import call_as_layer, has_keras_input
from ._keras.losses import LatestLosses, regularization_terms
from ._saving import checkpoints, keras_saving
from ._saving.load import loading
from ._saving.load.matching import LoadReport
from ._state.entries import VariableEntry
from ._state.store import HasStore, Store
from ._values import recomputation, selection, variants

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_HIDDEN = ["_func", "_store", "_shares_with", "_layer"]  # From a parent `tf.Module`.


class Template(tf_checkpoints.Module, keras_files.Saveable, HasStore, Generic[P, R], hidden=_HIDDEN):
    """A function that makes its variables on the first call, and gets them back on every other.

    Make one with `template` or `make_template`, and call it as you would the function. It is a `tf.Module`, so
    `tf.train.Checkpoint` saves it, and a module that has it as an attribute lists its variables. As on a Keras layer,
    `weights`, `trainable_weights` and `non_trainable_weights` are other names for its lists of variables.
    """

    # The attributes of a subclass that copies must have too.
    _COPIED: tuple[str, ...] = ()
    _func: Callable[P, R]
    _method: tuple[Any, int]  # For a decorated method: its function, and the id of its instance.
    _shares_with: Template[..., Any]  # For a shallow copy: the template whose store it has.
    _layer: Any  # Its `as_layer`, once it has been called on a `keras.Input`.

    def __init__(
        self,
        name: str,
        func: Callable[P, R],
        *,
        allow_new: bool = False,
        custom_getter: Callable[..., Any] | None = None,
        unique_name: str | None = None,
        instance: object = None,
    ) -> None:
        check_arguments(name, func, custom_getter)
        remember_source(getattr(func, "func", func), running.call is not None)
        store = Store(name, allow_new, custom_getter, unique_name)
        self._attach(tf_tracing.with_own_traces(func), store_for(store, instance))

    def _attach(self, func: Callable[P, R], store: Store) -> None:
        self._bind(func, store)
        store.template = store.template if store.template() and not store.is_inner else weakref.ref(self)
        if store.is_inner:
            store.part(Inner, store.name).note_function(func)

    def _bind(self, func: Callable[P, R], store: Store) -> None:
        self._start_module(store.name, ModuleView(store, _stand_in))
        # Not as attributes, since `tf.Module` would track the function.
        self.__dict__.update(
            _func=func, _store=store, __name__=getattr(func, "__name__", store.name), __doc__=func.__doc__
        )

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls the function, with the variables that its first call made."""
        if has_keras_input(args) or (kwargs and has_keras_input(kwargs.values())):
            return call_as_layer(self, args, kwargs)
        if may_be_recomputed():
            recomputation.note_template(self._store)
        return run(self, self._func, args, kwargs)

    if TYPE_CHECKING:
        # On a class, the decorators return a `Method`, which gives each instance a template.

        @overload
        def __get__(self, instance: None, owner: type, /) -> Template[P, R]: ...
        @overload
        def __get__(self: Template[Concatenate[S, Q], R], instance: S, owner: type, /) -> Template[Q, R]: ...
        def __get__(self, instance: Any, owner: type, /) -> Any: ...

    @property
    def __signature__(self) -> inspect.Signature:
        # Not `__wrapped__`: `tf.function` would call the bare function in our place.
        return tf_tracing.signature_for(sys._getframe(2), self._func)

    @property
    def func(self) -> Callable[P, R]:
        """The function that this template wraps."""
        return self._func

    @property
    def built(self) -> bool:
        """Whether a first call has succeeded."""
        return meant(self)._store.built

    @property
    def name_scope(self) -> tf.name_scope:
        """A `tf.name_scope` of the template's name."""
        return tf.name_scope(tf_graphs.op_name(self.name))

    @property
    def variable_scope(self) -> tf.compat.v1.VariableScope | None:
        """The scope of the template's variables; None until the first call opens it."""
        store = meant(self)._store
        return store.scope if store.has_scope else None

    var_scope = variable_scope  # Its older name on TensorFlow's template.

    @property
    def variable_scope_name(self) -> str | None:
        """The name of `variable_scope` with a slash, such as "dense/"."""
        scope = self.variable_scope
        return None if scope is None else scope.prefix.replace("//", "/")

    @property
    def named_variables(self) -> dict[str, tf.Variable]:
        """Each variable by its path, such as "block_1/w", in order of creation. A shared variable is there once."""
        return {path: entry.value for path, entry in listing_store(self).named().items()}

    @property
    def children(self) -> dict[str, Template[..., Any]]:
        """Each template that this one calls, at any depth, by its path, such as "block_1/attention".

        `submodules` has them too. A child that is made anew on each call can be called from here, unless its function
        refers to tensors or objects of its parent's call.
        """
        return children_of(listing_store(self), _stand_in)

    @property
    def trainable(self) -> bool:
        """Whether its variables are trained. As on a Keras layer, setting it sets it for all children and layers.

        >>> shift = template("shift")(lambda x: x + get_variable("bias", []))
        >>> shift.build(0.0)
        >>> shift.trainable = False
        >>> len(shift.trainable_variables), len(shift.non_trainable_variables)
        (0, 1)
        """
        return not meant(self)._store.is_frozen

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        freezing.set_by_user(meant(self)._store, self._func, bool(trainable))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable":  # `tf.Module` skips a value that it has already, but a child's flag may differ.
            object.__setattr__(self, name, value)
        elif address := tf_checkpoints.saved_model_being_loaded(sys._getframe(1)):
            self._store.part(keras_saving.Revived, self._store).load_from(*address)
        else:
            super().__setattr__(name, value)

    @property
    def variables(self) -> list[tf.Variable]:
        """The variables of this template and of those that it calls, in order of creation, with local ones last."""
        return self.global_variables + self.local_variables

    @property
    def global_variables(self) -> list[tf.Variable]:
        """The variables that are not in TF1's collection of local variables."""
        return _listed(entry for entry in listing_store(self).named().values() if not entry.is_local)

    @property
    def local_variables(self) -> list[tf.Variable]:
        """The variables in TF1's collection of local variables."""
        return _listed(entry for entry in listing_store(self).named().values() if entry.is_local)

    @property
    def trainable_variables(self) -> list[tf.Variable]:
        """The variables to give an optimizer. Those of frozen layers and children are left out."""
        store = listing_store(self)
        return _listed(entry for entry in store.named().values() if not store.is_frozen and entry.settings.trainable)

    @property
    def non_trainable_variables(self) -> list[tf.Variable]:
        """The global variables that are not trained, such as moving statistics."""
        trainable = set(map(id, self.trainable_variables))
        return [variable for variable in self.global_variables if id(variable) not in trainable]

    weights = variables
    trainable_weights = trainable_variables
    non_trainable_weights = non_trainable_variables

    @property
    def losses(self) -> list[tf.Tensor]:
        """One term for each regularized variable, then those that layers added in this thread's latest call."""
        store = listing_store(self)
        return regularization_terms(store) + store.part(LatestLosses, store.name).terms()

    def build(self, /, *args: Any, **kwargs: Any) -> None:
        """Makes the variables by tracing, without running anything. Takes tensors, arrays or `tf.TensorSpec`s.

        >>> @template
        ... def scale(x):
        ...     return x * get_variable("gain", x.shape[-1:])
        >>> scale.build(tf.TensorSpec([None, 3]))
        >>> scale.named_variables["gain"].shape
        TensorShape([3])
        """
        tf_tracing.trace_once(functools.partial(run, self, self._func), args, kwargs)

    def clone(self, *, share: bool | None = None) -> Template[P, R]:
        """A template of the same function that is unbuilt, and will have variables of its own.

        Args:
            share: What becomes of the templates that the function captures, at any depth. False gives the clone
                its own, and True shares them. With neither, a clone that would share variables raises
                `TemplateError`: here if the original has shown that, and otherwise when it is called. A captured
                layer can only be shared.

        >>> encoder = template("encoder")(lambda: tf.Variable(0.0))
        >>> net = make_template("net", lambda child: child(), child=encoder)
        >>> net.clone(share=False)() is net(), net.clone(share=True)() is net()
        (False, True)
        """
        return cloning.clone(meant(self), share)

    def _like(self, func: Callable[P, R], store: Store) -> Template[P, R]:
        twin = object.__new__(type(self))
        twin._attach(func, store)
        twin.__dict__.update({name: getattr(self, name) for name in self._COPIED})
        return twin

    def _sharing(self, func: Callable[P, R]) -> Template[P, R]:
        """A template with the same variables. Copies of the two will share theirs too."""
        twin = self._like(func, self._store)
        twin.__dict__["_shares_with"] = vars(self).get("_shares_with", self)
        return twin

    def load(
        self,
        source: Mapping[str, Any] | Template[..., Any] | str | os.PathLike[str],
        *,
        prefix: str | None = None,
        strict: bool = True,
        rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
    ) -> LoadReport:
        """Gives the variables saved values: now, or as the first call makes them.

        Args:
            source: Arrays by path, another template, or the path or URI of a checkpoint, `.npz` or `.safetensors` file.
            prefix: The scope or object in the source. It is needed only if several fit.
            strict: Whether to refuse values that do not match in full. Otherwise the report lists them.
            rename: A mapping from a key in the source, or its leading folders, to ours. Or a function from key to
                path. In either, None skips a key.

        Returns:
            A report with the lists `loaded`, `missing`, `mismatched` and `unused`. If the template is not built, its
            first call makes the checks and fills in the report.

        >>> @template
        ... def shift(x):
        ...     return x + get_variable("bias", [])
        >>> report = shift.load({"bias": 2.0})
        >>> float(shift(1.0)), report.loaded
        (3.0, ['bias'])
        """
        source = meant(source) if isinstance(source, Template) else source
        return loading.load(meant(self)._store, source, prefix, strict, rename=rename)

    def select(self, *patterns: str, trainable: bool | None = None) -> dict[str, tf.Variable]:
        """The part of `named_variables` whose paths match.

        Args:
            *patterns: `fnmatch` patterns for whole paths, such as "*/kernel". With none, all paths match. A pattern
                that matches no path raises `TemplateError`.
            trainable: True keeps only those in `trainable_variables`, and False only the others.

        Returns:
            A plain dict from path to variable, in order of creation.

        >>> net = template("net")(lambda x: tf.keras.layers.BatchNormalization(name="norm")(x))
        >>> net.build(tf.ones([2, 3]))
        >>> list(net.select("*/gamma")), list(net.select(trainable=False))
        (['norm/gamma'], ['norm/moving_mean', 'norm/moving_variance'])
        """
        return selection.select(listing_store(self), patterns, trainable)

    def with_values(self, mapping: Mapping[str, Any]) -> variants.WithValues[P, R]:
        """A function that runs the template with these values in place of the variables at their paths.

        Gradients of any order flow to the values, and other threads still see the variables. The call writes the
        other variables as usual, such as moving statistics. Writing a replaced one is an error, unless its value is a
        variable too: use `apply` for that.

        Args:
            mapping: Tensors, arrays or variables, by the paths of `named_variables`.

        Returns:
            A function with the template's arguments. Its `losses` has the penalties of the given values, and its
            `with_outputs` is like the template's.

        >>> @template
        ... def shift(x):
        ...     return x + tf.Variable(1.0, name="bias")
        >>> float(shift(1.0)), float(shift.with_values({"bias": 5.0})(1.0))
        (2.0, 6.0)
        """
        return variants.WithValues(meant(self), mapping)

    @tf_tracing.unconverted
    def apply(self, values: Mapping[str, Any], /, *args: P.args, **kwargs: P.kwargs) -> tuple[R, dict[str, tf.Tensor]]:
        """A pure call: it changes none of the template's variables, and returns what it would have written.

        Args:
            values: Tensors, arrays or variables, by the paths of `named_variables`. A path that is left out starts
                from its variable's current value.
            *args: The function's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The function's result, and a dict of tensors by path: the given values with the call's writes applied,
            and each other variable that the call wrote.

        >>> @template
        ... def count():
        ...     return tf.Variable(0, trainable=False, name="calls").assign_add(1)
        >>> count.build()
        >>> result, values = count.apply({"calls": 10})
        >>> int(result), int(values["calls"]), int(count.named_variables["calls"])
        (11, 11, 0)
        """
        return variants.apply(meant(self), values, args, kwargs)

    def with_outputs(self, *patterns: str) -> variants.WithOutputs[P, R]:
        """A function that runs the template and returns `(result, outputs)`.

        `outputs` maps the path of each child, Keras layer and Sonnet module that was called, and of each value
        given to `expose`, to a list of its outputs in the order of the calls.

        Args:
            *patterns: `fnmatch` patterns for the paths to return. With none, it has all that a graph could return.

        >>> @template
        ... def net(x):
        ...     return tf.keras.layers.Dense(1)(tf.keras.layers.Dense(8, name="hidden")(x))
        >>> result, outputs = net.with_outputs("hid*")(tf.ones([2, 3]))
        >>> outputs["hidden"][0].shape
        TensorShape([2, 8])
        """
        return variants.WithOutputs(self, patterns)

    def _can_run_graphs(self) -> bool:
        """Whether a function that is made from it, as by `with_values`, may run as a graph here."""
        return False

    def _without_graphs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Prepares for a call that must run the function itself, and gives the arguments for it."""
        return args, kwargs

    def summary(self, /, *args: Any, **kwargs: Any) -> str:
        """A table to print, or to end a notebook cell with.

        Without arguments it has the variables. Given tensors or `tf.TensorSpec`s, it traces the template as `build`
        does, and has the tree of calls with their output shapes and parameters.
        """
        return summary.summarize(meant(self), args, kwargs)

    def __repr__(self) -> str:
        state = f"built, {summary.parameter_count(self._store):,} parameters" if self.built else "not built"
        return f"<Template {self.name!r}: {state}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _copying.reduce(self)

    def __copy__(self) -> Template[P, R]:
        return self._sharing(self._func)

    def __deepcopy__(self, memo: dict[int, Any]) -> Template[P, R]:
        return _copying.deepcopy(meant(self), memo)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _copying.restore(self, state)

    def get_config(self) -> dict[str, Any]:
        """Called by Keras as it saves or copies a model. To be saved, the function must be registered with Keras."""
        return keras_saving.config_of(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Template[..., Any]:
        """Called by Keras as it loads a model."""
        return keras_saving.from_config(cls, config)

    def save_own_variables(self, file: Any) -> None:
        """Called by Keras to write the variables to a model's file."""
        keras_saving.save_variables(self._store, file)

    def load_own_variables(self, file: Any) -> None:
        """Called by Keras to read the variables from a model's file."""
        keras_saving.load_variables(self, file)

    def _checkpoint_node(self) -> checkpoints.Node:
        return self._store.part(checkpoints.Node, self._store)


def _stand_in(func: Callable[..., Any], store: Store) -> Template[..., Any]:
    template: Template[..., Any] = object.__new__(Template)
    template._bind(func, store)
    return template


def check_arguments(name: object, func: Any, custom_getter: object = None) -> None:
    if not isinstance(name, str):
        raise TemplateError(f"A template's name must be a string, as in template('dense'); got {name!r}.")
    if not callable(func) or not (custom_getter is None or callable(custom_getter)):
        raise refusal(name, f"{custom_getter if callable(func) else func!r} is not callable. Pass the function itself.")
    while isinstance(func, functools.partial):
        func = func.func
    for body in (func, type(func).__call__):
        if getattr(getattr(body, "__code__", None), "co_flags", 0) & _RUNS_LATER:
            raise refusal(
                name,
                "a generator or coroutine runs after its call has returned, when variables are no longer recorded. "
                "Make a template of the step that it repeats, and call that from it.",
            )


def _listed(entries: Iterable[VariableEntry]) -> list[tf.Variable]:
    return [shard for entry in entries for shard in tf_variables.shards_of(entry.value)]
