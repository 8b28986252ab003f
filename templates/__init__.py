"""Functions that create TensorFlow variables once, and get them back on every later call."""

from ._compat import versions as _versions

with _versions.explaining_moved_names():
    from . import _self_check  # noqa: F401
    from ._cells import wrap_cell
    from ._decorators import make_template, template
    from ._engine.tf1 import quick_layers  # noqa: F401 (they plug in on import)
    from ._errors import TemplateError
    from ._inside import get_variable, once, scope, scratch
    from ._inspect import op_names  # noqa: F401 (they plug in on import)
    from ._inspect.outputs import expose
    from ._install import install
    from ._layers import as_layer
    from ._stacking import ensemble, stacked
    from ._template import Template

__all__ = [
    "Template",
    "TemplateError",
    "as_layer",
    "ensemble",
    "expose",
    "get_variable",
    "install",
    "make_template",
    "once",
    "scope",
    "scratch",
    "stacked",
    "template",
    "wrap_cell",
]
