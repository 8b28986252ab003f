"""Makes `init_from_checkpoint` in a template do what it does in a v1 graph: give initial values, and no more."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from ..._compat.tf import tf_graphs
from ..._compat.tf1 import v1_stores
from ..._errors import listing
from ..call import Call, Phase, Plugin, running
from ..first_values.op_watch import Watch
from ..ownership.naming import outermost, plain_prefix
from .regularizers import FirstRequests


class WarmStart(Plugin):
    """Joins each call that makes variables, and every call of a template that has used `init_from_checkpoint`."""

    def start(self, call: Call) -> None:
        for graph in () if call.store.graph else {*tf_graphs.enclosing_graphs(), call.graph} - {None}:
            call.at_end(Phase.UNHOOK, v1_stores.intercept_init_from_checkpoint(graph, _initialize))


_IN_EVERY_CALL = WarmStart()


def _initialize(file: Any, assignments: Any) -> None:
    call = running.call
    assert call is not None
    call.store.attach(_IN_EVERY_CALL)
    made = {request.entry for request in call.part(FirstRequests).values() if request.is_new}
    if not (call.is_first or made):
        return
    assignments = dict(assignments)
    variables = _by_name(call, [target for target in assignments.values() if isinstance(target, str)])
    entries = [entry for _, entry in outermost(call).variables()]
    watches = [each.part(Watch) for each in (call, *call.ancestors())]
    used = [entry for entry in entries if any(watch.has_computed_with(entry.value) for watch in watches)]
    with tf.init_scope():
        # A restored or trained value outranks an initial one.
        older = [entry for entry in entries if entry.restored_at is not None or not (call.is_first or entry in made)]
        values = [entry.value.read_value() for entry in older]
        before = [entry.value.numpy() for entry in used]
        v1_stores.init_from_checkpoint(file, assignments, variables)
        for entry, value in zip(older, values, strict=True):
            entry.overwrite(value)
        late = [entry.path for entry, old in zip(used, before, strict=True) if not np.array_equal(old, entry.value)]
    if late:
        raise call.refuse(
            f"this eager call has computed with these before init_from_checkpoint gave them their values:\n"
            f"{listing(late)}\nCall build(...) on the template first, or run its first call in a tf.function."
        )


def _by_name(call: Call, targets: list[str]) -> Mapping[str, Any]:
    """The variables, under the names that they would have in a new graph unless the map has their present ones."""
    root, variables = outermost(call), dict(call.store.names.variables)
    if (plain := plain_prefix(root)) and not any(name.startswith(root.scope.prefix) for name in targets):
        variables = {name.replace(root.scope.prefix, plain, 1): value for name, value in variables.items()}
    scopes = [target for target in targets if target.endswith("/") and target != "/"]
    if missing := [scope for scope in scopes if not any(name.startswith(scope) for name in variables)]:
        raise call.refuse(
            f"init_from_checkpoint would load nothing into {missing[0]!r}. Call it after the variables are made, with "
            f"one of their scopes, or use load(...). So far get_variable has made:\n{listing(variables)}"
        )
    return variables
