"""The path of a new variable (rule 9). No counter of Keras's or of the process's templates may be in it."""

from ..._numbering import split_number
from ..._state.paths import is_seed
from ..._state.store import Store
from ..call import Call
from ..place.requests import Asker


def outermost(call: Call) -> Store:
    """The outermost running template whose names are in the same table as this call's."""
    return [other.store for other in (call, *call.ancestors()) if other.store.names is call.store.names][-1]


def plain_prefix(store: Store) -> str:
    """A template's scope with a slash, without the number that it gets if the process has had another of its name."""
    stem, number = split_number(store.scope.name)
    return f"{stem}/" if number and f"/{stem}".endswith(f"/{store.name}") else store.scope.prefix


def without_template_numbers(call: Call, path: str) -> str:
    """For a slot, which has its variable's full name in its own, and so the scope of that variable's template."""
    children = [(child, f"{entry.path}/") for child, entry in call.store.live_children() if child.has_scope]
    for store, folder in [(root := outermost(call), plain_prefix(root)), *children]:
        if store.scope.prefix != plain_prefix(store) and f"/{store.scope.prefix}" in f"/{path}":
            return f"/{path}".replace(f"/{store.scope.prefix}", f"/{folder}", 1)[1:]
    return path


def path_for(asker: Asker, folder: str | None = None) -> str:
    return asker.call.store.paths.take_numbered(base_path(asker, True, folder))


def base_path(asker: Asker, take: bool, folder: str | None = None) -> str:
    """The path before its own number. With `take`, the layers on the way get their folders."""
    paths, folder, name = asker.call.store.paths, asker.folder if folder is None else folder, asker.name or "Variable"
    for label in asker.labels:
        if known := asker.known_folder(label, folder):
            folder = known
        elif take:
            folder = paths.move_folder(label.owner, folder + label.text, is_seed(name))
        else:
            folder = paths.next_free(folder + label.text) + "/"
        if take and not is_seed(name):
            paths.provisional.discard(folder)
    return folder + (without_template_numbers(asker.call, name) if "/" in name else name)
