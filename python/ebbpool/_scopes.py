"""Scopes: sets of references to kill, held weakly, and which of them a new array joins.

A context variable has the stack of open scopes. A task or a thread that is started with a copy of
the context sees that stack too, but does not own it, and so adds nothing to its scopes. Generators
share their caller's context, so a scope also counts only while the generator or coroutine that it
was entered in is running. The steps that a signal must not cut short are in the native base.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import itertools
import sys
import weakref
from collections.abc import Callable
from contextvars import Context, ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast

from . import _native
from ._frames import SUSPENDABLE
from ._native import Array
from ._reachable import arrays_in

if TYPE_CHECKING:
    from ._pool import Pool

_P = ParamSpec("_P")
_T = TypeVar("_T")

# In the order of entry. An empty one belongs to no context, and is never filled again.
open_scopes: ContextVar[list[_Entry] | None] = ContextVar("ebbpool.scopes", default=None)
_probe: ContextVar[None] = ContextVar("ebbpool.scopes.probe")


class _Entry:
    """One entry into a scope. The native base puts it in `stack`, and takes it out again."""

    __slots__ = ("arrays", "context", "frames", "pool", "pool_key", "stack")

    def __init__(self, pool: Pool, frame: FrameType | None) -> None:
        # The pool is held, so that no other gets its key.
        self.pool, self.pool_key = pool, pool._key
        self.arrays: set[weakref.ref[Array]] = set()
        self.frames = _suspendable_frames(frame)
        self.context = _current_context()
        stack = open_scopes.get()
        # A slice, as its owner may empty it on another thread.
        if not stack or not (first := stack[:1]) or first[0].context is not self.context:
            open_scopes.set(stack := [])
        self.stack: list[_Entry] = stack

    def add(self, array: Array) -> None:
        self.arrays.add(weakref.ref(array, self.arrays.discard))

    def owner(self) -> FrameType | None:
        """The generator or coroutine that it is open in.

        A coroutine that ends leaves it to its caller. After a generator's end, it takes nothing.
        """
        # The collector tracks a frame from the moment that its code has finished.
        while self.frames and gc.is_tracked(self.frames[-1]) and _is_coroutine(self.frames[-1]):
            self.frames.pop()
        return self.frames[-1] if self.frames else None


def _is_coroutine(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE)


def _suspendable_frames(frame: FrameType | None) -> list[FrameType]:
    """The coroutines from `frame` outward and the first generator, with the innermost last.

    A generator may outlive its caller, whose frame would keep it and every other local alive.
    The generator of a `contextmanager` is left out, as its `yield` stands for the `with` block.
    """
    frames = []
    while frame:
        caller = frame.f_back
        if frame.f_code.co_flags & SUSPENDABLE:
            if _is_coroutine(frame):
                frames.append(frame)
            elif not caller or caller.f_globals is not vars(contextlib):
                frames.append(frame)
                break
        frame = caller
    return frames[::-1]


def _current_context() -> Context:
    """Whatever library runs the tasks. Python has no function for it, but a token holds it."""
    for part in gc.get_referents(_probe.set(None)):
        if type(part) is Context:
            return part
    raise NotImplementedError("scopes do not work on this version of Python")


def _enclosing(stack: list[_Entry], pool_key: int) -> list[_Entry]:
    """The scopes of a pool that the running code is inside, from the innermost outward."""
    context, outer = _current_context(), []
    by_owner: dict[FrameType, list[_Entry]] = {}
    # A copy, as a generator may leave its scope on another thread.
    for entry in stack[::-1]:
        if entry.pool_key == pool_key and entry.context is context:
            if entry.frames and (owner := entry.owner()):
                by_owner.setdefault(owner, []).append(entry)
            else:
                outer.append(entry)
    return _by_call_stack(by_owner) + outer if by_owner else outer


def _by_call_stack(by_owner: dict[FrameType, list[_Entry]]) -> list[_Entry]:
    """Those whose owners are running. One may be resumed inside a scope newer than its own."""
    running: list[_Entry] = []
    frame = sys._getframe().f_back
    while frame and by_owner:
        running += by_owner.pop(frame, ())
        frame = frame.f_back
    return running


def add_to_scope(stack: list[_Entry], pool_key: int, array: Array) -> None:
    """Gives a new array to the innermost scope of its pool, if there is one."""
    if scopes := _enclosing(stack, pool_key):
        scopes[0].add(array)


class Scope(_native.Scope):
    """Frees, at its exit, the references to one pool that its thread or task made inside it.

    Those are arrays, views and imports. Get one from `Pool.scope`. As a decorator, it opens anew
    for each call of a function or coroutine function, and keeps what that returns. In a generator,
    it takes nothing while that is suspended.

    >>> with ebbpool.scope() as scope:
    ...     scratch, result = ebbpool.empty(1000), scope.keep(ebbpool.zeros(3))
    >>> scratch.alive, result.alive
    (False, True)
    """

    __module__ = "ebbpool"

    def __init__(self, pool: Callable[[], Pool]) -> None:
        self._pool = pool

    def keep(self, value: _T) -> _T:
        """Hands the arrays in `value` to the enclosing scope, if any, and returns `value`.

        It looks inside containers, the attributes of objects, and closures, but not inside classes
        or modules. A view of a kept array is a reference of its own, and must be kept too.
        """
        this = self._entry
        if this is None:
            raise ValueError("this scope is not open: call keep inside its with block")
        scopes = iter(_enclosing(this.stack, this.pool_key))
        holders = [this, *itertools.takewhile(lambda entry: entry is not this, scopes)]
        outer = next(scopes, None)
        arrays, at_stake = arrays_in(value), [holder.arrays for holder in holders]
        # A large value is searched only while there are arrays to lose.
        while any(at_stake) and (array := next(arrays, None)) is not None:
            reference = weakref.ref(array)
            for references in at_stake:
                if reference in references:
                    references.discard(reference)
                    if outer:
                        outer.add(array)
        return value

    def __enter__(self) -> Self:
        # Not native: after a native one, Python 3.14 looks for signals before the block has begun.
        entry = _Entry(self._pool(), sys._getframe().f_back)
        if self._entry:
            raise ValueError("this scope is open already: make another with scope()")
        try:
            self._open(entry)
            return self
        except BaseException:
            self.__exit__()
            raise

    def __call__(self, function: Callable[_P, _T]) -> Callable[_P, _T]:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "a scope cannot decorate a generator, which returns before its code has run: "
                "open one inside it, and keep what it yields"
            )

        def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            with Scope(self._pool) as scope:
                return scope.keep(function(*args, **kwargs))

        async def call_async(*args: _P.args, **kwargs: _P.kwargs) -> object:
            with Scope(self._pool) as scope:
                return scope.keep(await cast(Any, function)(*args, **kwargs))

        if inspect.iscoroutinefunction(function):
            return cast(Callable[_P, _T], functools.wraps(function)(call_async))
        return functools.wraps(function)(call)
