"""Griffe extension for what static analysis misses: lazily imported names, and methods created by a wrapper."""

import copy
import inspect
from itertools import groupby

import griffe

import pyrojlcm
from pyrojlcm.reporting.plots import Plots


class FacadeExtension(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for facade in (pyrojlcm.Fit, Plots):
            add_members(facade, pkg)
        for name in pyrojlcm.__all__:
            pkg.set_member(name, griffe.Alias(name, get_source_object(getattr(pyrojlcm, name), pkg)))
        get_source_object(pyrojlcm.fit, pkg).docstring.value = pyrojlcm.fit.__doc__  # completed at import
        set_default_values(pkg["JointData.__init__"], pyrojlcm.JointData)
        group_parameters(pkg)


def get_source_object(definition, package):
    return package.modules_collection[f"{definition.__module__}.{definition.__qualname__}"]


def add_members(facade, package):
    griffe_object = get_source_object(facade, package)
    for name, member in vars(facade).items():
        if isinstance(member, property):
            attribute = griffe_object[name]
            attribute.docstring = griffe.Docstring(member.__doc__, parent=attribute)
            attribute.value, attribute.labels = None, {"property"}
        elif hasattr(member, "__wrapped__"):
            method = copy.copy(get_source_object(inspect.unwrap(member), package))
            method.name, method.lineno = name, griffe_object[name].lineno
            if not isinstance(member, staticmethod):  # the facade supplies the first argument
                method.parameters = griffe.Parameters(*list(method.parameters)[1:])
            set_default_values(method, member)
            griffe_object.set_member(name, method)


def set_default_values(griffe_object, function):
    """Replace the name of each default's constant with its value."""
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.default is not parameter.empty:
            griffe_object.parameters[name].default = repr(parameter.default)


def group_parameters(griffe_object):
    """Keep `level, draws, seed` as one entry: griffe would repeat it, each time with the first one's default."""
    for section in griffe_object.docstring.parsed if griffe_object.docstring else ():
        if isinstance(section, griffe.DocstringSectionParameters):
            groups = groupby(section.value, lambda entry: entry.description or entry.name)
            section.value = [merge_entries(*entries) for _, entries in groups]
    for member in griffe_object.members.values():
        if not member.is_alias:
            group_parameters(member)


def merge_entries(first, *others):
    annotation = None if others else first.annotation
    if isinstance(annotation, griffe.ExprTuple):  # a list of choices
        annotation = ", ".join(map(str, annotation.elements))
    name = ", ".join(entry.name for entry in (first, *others))
    return griffe.DocstringParameter(name, description=first.description, annotation=annotation)
