"""Scopes: lists of references to kill, held weakly.

The innermost is in a context variable. A task or a thread that is started with a copy of the
context sees the scope too, but does not own it, and so adds nothing to it.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast

from ._errors import Error
from ._native import Array, count_scopes

if TYPE_CHECKING:
    from ._pool import Pool

_P = ParamSpec("_P")
_T = TypeVar("_T")

innermost: ContextVar[_Open | None] = ContextVar("ebbpool.scope", default=None)
_probe: ContextVar[None] = ContextVar("ebbpool.scope.owner")


class _Open:
    """One entry into a scope."""

    def __init__(self, pool: Pool) -> None:
        self.pool: Pool | None = pool
        self.outer = innermost.get()
        self.arrays: set[weakref.ref[Array]] = set()
        self._token = _probe.set(None)
        count_scopes(1)

    def is_owned_here(self) -> bool:
        """Only the context that made a token can redeem it, whatever library runs the tasks."""
        try:
            _probe.reset(self._token)
        except (ValueError, RuntimeError):
            return False
        self._token = _probe.set(None)
        return True

    def close(self) -> None:
        self.pool = None
        count_scopes(-1)
        # Generators can leave their scopes out of order.
        current = innermost.get()
        while current and current.pool is None:
            current = current.outer
        innermost.set(current)
        failures = []
        for reference in self.arrays.copy():
            try:
                if (array := reference()) is not None:
                    array.free()
            except Error as failure:
                failures.append(failure)
        self.arrays.clear()
        if failures:
            raise failures[0]


def adopt(scope: _Open | None, pool_key: int, array: Array) -> None:
    """Gives `array` to the innermost scope of its pool, from `scope` outward."""
    while scope:
        if (pool := scope.pool) and pool._key == pool_key:
            if scope.is_owned_here():
                scope.arrays.add(weakref.ref(array, scope.arrays.discard))
            return
        scope = scope.outer


def _arrays_in(value: object) -> Iterator[Array]:
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Array):
            yield item
        elif isinstance(item, tuple | list | set | frozenset | dict) and id(item) not in seen:
            seen.add(id(item))
            pending.extend(item.values() if isinstance(item, dict) else item)


class Scope:
    """Frees, at its exit, the references to one pool that its thread or task made inside it.

    Those are arrays, views and imports. Get one from `Pool.scope`. As a decorator, it opens anew
    for each call of a function or coroutine function, and keeps what that returns.

    >>> with ebbpool.scope() as scope:
    ...     scratch, result = ebbpool.empty(1000), scope.keep(ebbpool.zeros(3))
    >>> scratch.alive, result.alive
    (False, True)
    """

    __module__ = "ebbpool"

    def __init__(self, pool: Callable[[], Pool]) -> None:
        self._pool = pool
        self._open: _Open | None = None

    def keep(self, value: _T) -> _T:
        """Hands the arrays in `value` to the enclosing scope, if any, and returns `value`.

        It looks inside tuples, lists, sets and the values of dicts. A view of a kept array is a
        reference of its own, and must be kept too.
        """
        this = self._open
        if this is None or this.pool is None:
            raise ValueError("this scope is not open: call keep inside its with block")
        holders, inner = [this], innermost.get()
        while inner and inner is not this:
            if inner.pool is this.pool and inner.is_owned_here():
                holders.append(inner)
            inner = inner.outer
        for array in _arrays_in(value):
            reference = weakref.ref(array)
            for holder in holders:
                if reference in holder.arrays:
                    holder.arrays.discard(reference)
                    adopt(this.outer, this.pool._key, array)
        return value

    def __enter__(self) -> Self:
        if self._open:
            raise ValueError("this scope is open already: make another with scope()")
        self._open = _Open(self._pool())
        innermost.set(self._open)
        return self

    def __exit__(self, *_: object) -> None:
        this, self._open = self._open, None
        if this:
            this.close()

    def __call__(self, function: Callable[_P, _T]) -> Callable[_P, _T]:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "a scope cannot decorate a generator, as it would stay open over the caller's "
                "code: open one between the yields"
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
