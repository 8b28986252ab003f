"""Functions that create TensorFlow variables once, and get them back on every later call."""

from ._cells import wrap_cell
from ._decorators import make_template, template
from ._errors import TemplateError
from ._inside import get_variable, scratch
from ._layers import as_layer
from ._once import once
from ._template import Template

__all__ = [
    "Template",
    "TemplateError",
    "as_layer",
    "get_variable",
    "make_template",
    "once",
    "scratch",
    "template",
    "wrap_cell",
]
