"""Finds the key that a path has in a source: chooses the prefix, and follows TF1's names."""

import collections
import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from ..._compat.tf import tf_graphs
from ..._errors import listing, refusal
from ..._numbering import without_numbers
from ..._state.entries import Spec
from ..._state.store import Store
from . import restacking
from .renaming import Renaming, View
from .sources import Saved

_PART = re.compile(r"/part_\d+$")
_COUNTER = re.compile(r"(?:.*/)?(global_step|(?<=Adam/)beta\d_power)")
_STEPS = re.compile(r"global_step|beta\d_power(_\d+)?")


def whole_of(path: str) -> str:
    """For a partition, the path of the variable that it is a part of."""
    return _PART.sub("", path)


def by_folder(paths: list[str]) -> dict[str, list[str]]:
    """The rest of each path, by every folder that it is in: "", "a/", "a/b/"."""
    folders = collections.defaultdict(list, {"": list(paths)})
    for path in paths:
        for slash in re.finditer("/", path):
            folders[path[: slash.end()]].append(path[slash.end() :])
    return folders


class Lookup:
    """One source, seen from one template. Before the first call has ended, the choice of a prefix is provisional."""

    def __init__(self, store: Store, saved: Saved, given: str | None, renaming: Renaming) -> None:
        self._store, self._saved, self.given, self._renaming = store, saved, given, renaming
        self._chosen: str | None = None  # A prefix under which one of the template's own variables was found.
        self._views: dict[str, View] = {}
        self._rivals: dict[tuple[str, str], list[str]] = {}

    @property
    def prefix(self) -> str:
        if (known := self._chosen if self.given is None else self.given) is not None:
            return known
        scopes = self._scopes_of(self._store) if self._saved.objects is None else []
        return next((scope for scope in scopes if self._folders.get(scope)), "")

    @functools.cached_property
    def _folders(self) -> dict[str, list[str]]:
        return by_folder(list(self._saved.keys))

    def view(self, prefix: str) -> View:
        if prefix not in self._views:
            goes_by_scope = self._saved.objects is None
            keys = self._saved.keys if goes_by_scope else [prefix + rest for rest in self._folders.get(prefix, ())]
            self._views[prefix] = self._renaming.view(keys, prefix, goes_by_scope and self.given is None)
        return self._views[prefix]

    def rivals_of(self, store: Store) -> list[str]:
        """The source's scopes that are named like the template's, if there are several."""
        names = (f"{store.scope.name}/" if store.has_scope else "", f"{tf_graphs.op_name(store.name)}/")
        if names not in self._rivals:
            stems = {without_numbers(name) for name in names if name}
            # Only a source that has the plain name could give another template's values for it.
            folders = self._folders if any(key.startswith(names[1]) for key in self._saved.keys) else {}
            found = sorted(folder for folder in folders if without_numbers(folder) in stems)
            self._rivals[names] = found if len(found) > 1 else []
        return self._rivals[names]

    def _scopes_of(self, store: Store) -> list[str]:
        """The template's scope, and its name unless the source has several templates of that name."""
        names = [store.scope.name if store.has_scope else "", store.unique_name]
        return [f"{name}/" for name in dict.fromkeys([*names, "" if self.rivals_of(store) else store.name]) if name]

    def _candidates(self) -> list[str]:
        if self.given is not None:
            return [self.given]
        return [*self._scopes_of(self._store), ""] if self._saved.objects is None else self._saved.objects

    def _key_under(self, prefix: str, path: str) -> str | None:
        # The path of a TF1 optimizer's slot ends with a slash, and its name does not.
        if path not in (keys := self.view(prefix).keys):
            restacking.add_if_derivable(self.view(prefix), prefix, path, self.read)
        return keys.get(path) or (keys.get(whole_of(path).removesuffix("/")) if keys else None)

    def read(self, key: str) -> Any:
        return key.read() if isinstance(key, restacking.Derived) else self._saved.read(key)

    def choose(self, wanted: Mapping[str, Spec], is_final: bool = False) -> None:
        """Takes the prefix under which most of the paths are saved."""
        if self._chosen is not None and not is_final:
            return
        own = [path for path in wanted if not self.outside_scope(path)]
        scores = {}
        for prefix in self._candidates():
            keys = (
                {path: key for path in own if (key := self._key_under(prefix, path))} if self.view(prefix).keys else {}
            )
            if keys:
                specs = self._saved.specs
                scores[prefix] = (
                    len(keys),
                    sum(_agree(specs[key], wanted[path]) for path, key in keys.items() if key in specs),
                )
        best = [prefix for prefix, score in scores.items() if score == max(scores.values())]
        if is_final and len(best) > 1 and self._saved.objects is not None:
            raise refusal(
                self._store.name,
                f"several objects in the checkpoint fit it:\n{listing([repr(prefix[:-1]) for prefix in best])}\n"
                "Pass one of them as prefix=....",
            )
        self._chosen = next(iter(best), None)
        # A mapping is usually the template's own listing, which may have a child of the template's name.
        if "" in best and not (is_final or self._saved.is_checkpoint):
            self._chosen = best[0] if all(key.startswith(best[0]) for key in self._saved.keys) else ""

    def may_have(self, path: str) -> bool:
        if self._chosen is None and any(self._key_under(prefix, path) for prefix in self._candidates()):
            return True
        return self.key_of(path) is not None

    def key_of(self, path: str) -> str | None:
        prefix = self.prefix
        key = self._key_under(prefix, path)
        if not self._saved.has_tf1_names:
            return key
        if not (outside := self.outside_scope(path)):
            store = self._store
            key = key or (self._key_under(store.scope.prefix, path) if self.given == "" and store.has_scope else None)
            return key or self._key_of_a_counter(prefix, path)
        # With no prefix, a sibling's path may by chance be the TF1 name of another template.
        if key and (prefix or self._chosen == "" or key not in (path, whole_of(path))):
            return key
        owner, rest = outside
        if (scope := self.tf1_scope(owner)) is not None and (named := self._key_under("", scope + rest)):
            return named
        return None if self.given is None and self.rivals_of(owner) else key

    def _key_of_a_counter(self, prefix: str, path: str) -> str | None:
        """In a script, the step and Adam's powers are in no scope. Of two Adams, we cannot tell which is ours."""
        if name := _COUNTER.fullmatch(path):
            for folder in (prefix, ""):
                if key := self._key_under(folder, name[1]):
                    return None if self._key_under(folder, f"{name[1]}_1") else key
        return None

    def is_optimizers(self, path: str) -> bool:
        """For a TF1 checkpoint. A slot or a moving average has its variable's full name, under any scope."""
        if not self._saved.has_tf1_names:
            return False
        parts = (self.key_of(path) or path).split("/")
        folders = ("/".join(parts[start:end]) for start, end in itertools.combinations(range(len(parts)), 2))
        return bool(_STEPS.fullmatch(parts[-1])) or any(folder in self._saved.keys for folder in folders)

    def tf1_scope(self, store: Store) -> str | None:
        return next((scope for scope in self._scopes_of(store) if self._folders.get(scope)), None)

    def outside_scope(self, path: str) -> tuple[Store, str] | None:
        """For a TF1 checkpoint: a template that has the path and a scope of its own, and the path within that."""
        found = None
        for parent, child, rest in _descend(self._store, path, {self._store}) if self._saved.has_tf1_names else ():
            if child.has_scope and not (parent.has_scope and child.scope.prefix.startswith(parent.scope.prefix)):
                found = child, rest
        return found


def _descend(store: Store, path: str, visited: set[Store]) -> Iterator[tuple[Store, Store, str]]:
    """Each template on the way to a path, with its parent and the rest of the path."""
    for child, entry in store.live_children() if path not in store.members else ():
        if entry.path and path.startswith(folder := entry.folder_under("")) and child not in visited:
            yield store, child, path.removeprefix(folder)
            yield from _descend(child, path.removeprefix(folder), {*visited, child})
            return


def _agree(saved: Spec, wanted: Spec) -> bool:
    return wanted.fits(tf.TensorSpec(*saved))
