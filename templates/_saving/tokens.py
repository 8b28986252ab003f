"""Refers to an object by plain text, which finds it again only in the same process and for as long as it lives."""

import os
import uuid
import weakref
from typing import Any

_PROCESS = uuid.uuid4().hex
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def token_of(item: object) -> str:
    token = f"{os.getpid()}-{id(item)}-{_PROCESS}"
    _objects[token] = item
    return token


def object_of(token: str) -> Any:
    """None if it is gone. A forked process has the table too, but other objects."""
    return _objects.get(token) if token.startswith(f"{os.getpid()}-") else None
