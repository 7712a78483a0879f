"""Changes what a module does by giving it a subclass of the same name, and takes that back.

This keeps its identity, parameters, hooks and attributes. Unlike a `forward` that is stored on the
instance, a class also serves copies, pickles and `DataParallel` replicas.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch.nn.utils import parametrize

# A class to mix in below the original, or a function from the class so far to its new members.
# Pickled models refer to it, so it must keep its name and place.
Recipe = type | Callable[[Any], dict[str, Any]]


def add(module: Any, recipe: Recipe) -> None:
    """Gives the module's class one more recipe, unless it has that already."""
    kind = class_of(module)
    if recipe not in recipes_of(kind):
        set_class(module, subclass(original_of(kind), (*recipes_of(kind), recipe)))


def remove(module: Any, *recipes: Recipe) -> None:
    """Takes away these recipes, or with none given, all but those that are `permanent`."""
    kind = class_of(module)
    had = recipes_of(kind)
    going = recipes or [recipe for recipe in had if not getattr(recipe, "permanent", False)]
    kept = tuple(recipe for recipe in had if recipe not in going)
    if kept != had:
        set_class(module, subclass(original_of(kind), kept))


def original_of(kind: type) -> type:
    return kind.__dict__.get("_fastattn_original", kind)


def recipes_of(kind: type) -> tuple[Recipe, ...]:
    return kind.__dict__.get("_fastattn_recipes", ())


def class_of(module: Any) -> Any:
    # A parametrized module has a class of its own, which torch later strips by taking its base.
    return type(module).__base__ if parametrize.is_parametrized(module) else type(module)


def set_class(module: Any, kind: type) -> None:
    # Offloading hooks keep the bound `forward` of the class that the module had.
    bound = {
        attribute: method.__name__
        for attribute, method in vars(module).items()
        if isinstance(method, MethodType) and method.__self__ is module
        if getattr(type(module), method.__name__, None) is method.__func__
    }
    if parametrize.is_parametrized(module):
        type(module).__bases__ = (kind,)
    else:
        module.__class__ = kind
    for attribute, name in bound.items():
        vars(module)[attribute] = MethodType(getattr(kind, name), module)


@functools.cache
def subclass(original: Any, recipes: tuple[Recipe, ...]) -> Any:
    """The subclass of `original` with these recipes, of which the last is the outermost."""
    if not recipes:
        return original
    base, recipe = subclass(original, recipes[:-1]), recipes[-1]
    bases, members = ((base, recipe), {}) if isinstance(recipe, type) else ((base,), recipe(base))
    for name, member in members.items():
        if isinstance(member, FunctionType) and hasattr(base, name):
            members[name] = _until_removed(recipe, member, getattr(base, name))

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle would find the original class under this one's name.
        make, arguments, *state = original.__reduce_ex__(self, protocol)
        arguments = [original if argument is type(self) else argument for argument in arguments]
        return new_instance, (make, arguments, recipes), *state

    # transformers looks a model up by its class's name and module, so both stay as they are.
    members |= {"__module__": original.__module__, "__qualname__": original.__qualname__}
    members |= {"_fastattn_original": original, "_fastattn_recipes": recipes}
    return type(original)(original.__name__, bases, members | {"__reduce_ex__": reduce})


def new_instance(make: Any, arguments: list[Any], recipes: tuple[Recipe, ...]) -> Any:
    """Unpickles a module with its recipes. Pickles name this function."""
    module = make(*arguments)
    module.__class__ = subclass(module.__class__, recipes)
    return module


def _until_removed(recipe: Recipe, method: Any, inherited: Any) -> Any:
    """Makes `method` call `inherited` after `remove`, since a hook may keep it bound."""

    @functools.wraps(inherited)  # Trainer and `generate` read the signature.
    def run(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_in_use = recipe in getattr(type(self), "_fastattn_recipes", ())
        return (method if is_in_use else inherited)(self, *args, **kwargs)

    return run
