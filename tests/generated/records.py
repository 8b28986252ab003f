"""The reference's picture of a template: its variables and their paths."""

import dataclasses
import itertools


@dataclasses.dataclass(eq=False)
class Variable:
    value: float
    # The value that it was asked for with, before any training.
    initial: float
    # Whether `with_values` can stand in for it.
    replaceable: bool


@dataclasses.dataclass(eq=False)
class Record:
    allow_new: bool = False
    # The template that makes this one anew on each call.
    maker: "Record | None" = None
    built: bool = False
    # Variables and inner templates by identity.
    known: dict = dataclasses.field(default_factory=dict)
    # Variables and children by path.
    members: dict = dataclasses.field(default_factory=dict)
    # The places at which each name was given.
    names: dict = dataclasses.field(default_factory=dict)

    def add(self, pattern, base, member):
        """Lists a member under `pattern.format(base)`, where `base` is numbered from its second use."""
        taken = {path.split("/")[0] for path in self.members} if pattern.startswith("{}") else ()
        candidates = itertools.chain([base], (f"{base}_{number}" for number in itertools.count(1)))
        self.members[pattern.format(next(name for name in candidates if name not in taken))] = member

    def named_variables(self, prefix="", seen=None):
        """Children's are included. What is shared appears once, under its first path."""
        seen, named = set() if seen is None else seen, {}
        for path, member in self.members.items():
            if member not in seen:
                seen.add(member)
                is_child = isinstance(member, Record)
                named |= member.named_variables(f"{prefix}{path}/", seen) if is_child else {prefix + path: member}
        return named
