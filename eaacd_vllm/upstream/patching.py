"""Applies the patches of `patches.py`, each once its target is seen to be what it expects.

All are applied or checked at start-up, so a change in vLLM never first shows on a request.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from eaacd_vllm.errors import UserError
from eaacd_vllm.upstream import releases
from eaacd_vllm.upstream.patches import PATCHES

Wrapper = Callable[..., Any]  # takes the original function, then the arguments of the call

_APPLIED = "eaacd_patches"  # on a patched function: the names of the patches around it


def patch(*wrappers: Wrapper, on: Any = None) -> None:
    """Wrap the targets of the patch that has each wrapper's name. A second call changes nothing.

    `on` is the object that plays a target's role. For a target that is a method of a vLLM class,
    it is the one instance to patch.
    """
    for wrapper in wrappers:
        for target in PATCHES[wrapper.__name__].targets:
            owner = _checked_owner(wrapper.__name__, target, on)
            _wrap(owner if on is None else on, _attribute(target), wrapper)


@contextmanager
def patched(wrapper: Wrapper) -> Iterator[None]:
    """The same for a while, of a patch with one target."""
    (target,) = PATCHES[wrapper.__name__].targets
    owner = _checked_owner(wrapper.__name__, target, None)
    with swapped(wrapper.__name__, owner, getattr(owner, _attribute(target))):
        patch(wrapper)
        yield


@contextmanager
def swapped(name: str, on: Any, value: Any) -> Iterator[None]:
    """Replace a target for a while. Steps do this, so it checks nothing: call `check_role`."""
    attribute = _attribute(PATCHES[name].targets[0])
    original = getattr(on, attribute)
    setattr(on, attribute, value)
    try:
        yield
    finally:
        setattr(on, attribute, original)


def check(*names: str) -> None:
    """For patches that are overrides in a subclass of ours."""
    for name in names:
        for target in PATCHES[name].targets:
            _checked_owner(name, target, None)


def check_role(role: str, player: Any) -> None:
    """The same for every target of this role: overrides, and what `swapped` replaces."""
    for name, entry in PATCHES.items():
        for target in entry.targets:
            if target == f"{role}.{_attribute(target)}":
                _checked_owner(name, target, player)


def changed(what: str) -> UserError:
    return UserError(
        f"eaacd-vllm does not fit this build of vLLM {version('vllm')}: {what}. "
        f'Install "vllm=={releases.installed()}.0", or a newer eaacd-vllm.'
    )


def _attribute(target: str) -> str:
    return target.replace(":", ".").rpartition(".")[2]


def _checked_owner(name: str, target: str, player: Any) -> Any:
    attribute = _attribute(target)
    try:
        owner = resolve_name(target.removesuffix(attribute)[:-1]) if ":" in target else player
        found = getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise changed(f"the patch {name} needs {target} ({error})") from None
    if (newest := PATCHES[name].parameters) is not None:
        expected = releases.parameters_of(name, newest).split()
        actual = [p for p in inspect.signature(found).parameters if p not in ("self", "cls")]
        if expected[-1:] == ["..."]:
            actual[len(expected) - 1 :] = ["..."]
        if actual != expected:
            raise changed(
                f"the patch {name} expects {target} to take ({', '.join(expected)}), "
                f"and it takes ({', '.join(actual)})"
            )
    return owner


def _wrap(owner: Any, attribute: str, wrapper: Wrapper) -> None:
    original = getattr(owner, attribute)
    applied = getattr(original, _APPLIED, ())
    if wrapper.__name__ in applied:
        return

    @functools.wraps(original, updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(replacement, _APPLIED, (*applied, wrapper.__name__))
    takes_no_self = isinstance(owner, type) and isinstance(
        inspect.getattr_static(owner, attribute), staticmethod | classmethod
    )
    setattr(owner, attribute, staticmethod(replacement) if takes_no_self else replacement)
