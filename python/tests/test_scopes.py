import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import threading
import types
import weakref

import numpy as np
import pytest

import ebbpool


def test_a_scope_frees_all_but_what_is_kept_on_errors_too(pool):
    before = pool.empty(1)
    with pytest.raises(KeyError), pool.scope() as scope:
        lost, kept = pool.empty(10), scope.keep(pool.empty(100))
        raise KeyError
    assert (before.alive, lost.alive, kept.alive) == (True, False, True)
    assert pool.stats().live_bytes == 808
    with pytest.raises(ValueError, match="not open"):
        scope.keep(kept)


def test_keep_hands_to_the_enclosing_scope(pool):
    before = pool.empty(1)
    with pool.scope() as outer:
        with pool.scope() as inner:
            one, both = inner.keep(pool.empty(1)), outer.keep(pool.empty(1))
            inner.keep(before)
        assert one.alive
    assert (one.alive, both.alive, before.alive) == (False, True, True)


def test_a_scope_holds_weakly(pool):
    with pool.scope():
        for _ in range(10):
            pool.empty(32 << 20, "uint8")
        assert pool.stats().live_bytes == 0


def test_a_view_belongs_to_the_scope_that_it_is_made_in(pool):
    outside = pool.zeros(4)
    with pool.scope() as scope:
        of_outside, base = outside[1:], pool.zeros(4)
        kept = scope.keep(base[1:])
    assert (outside.alive, of_outside.alive, base.alive) == (True, False, False)
    assert kept.free()


def test_a_scope_takes_only_its_own_pools_arrays(pool):
    other = ebbpool.Pool(backend="host")
    with pool.scope():
        with other.scope():
            array = pool.empty(1)
        assert array.alive
        foreign = other.empty(1)
    assert (array.alive, foreign.alive) == (False, True)


def test_a_decorated_function_keeps_what_it_returns(pool):
    made = []

    @pool.scope()
    def function(depth):
        made.append(pool.empty(1))
        result = [pool.empty(1), {"key": (pool.empty(1),)}, function(depth - 1) if depth else None]
        result.append(result)
        return result

    result = function(2)
    assert function.__name__ == "function"
    assert result[2][2][1]["key"][0].alive
    assert pool.stats().live_bytes == 6 * 8
    assert not any(array.alive for array in made)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    array: object


class Plain:
    def __init__(self, array):
        self.array, self.cycle = array, self

    def method(self):
        return self.array

    @property
    def trap(self):
        raise AssertionError("the search ran the object's code")


def in_object_array(array):
    holder = np.empty((1, 1), [("field", object)])
    holder["field"][0, 0] = [array]
    return holder


@pytest.mark.parametrize(
    "wrap",
    [
        Slotted,
        Plain,
        KeyError,
        in_object_array,
        lambda array: Plain(array).method,
        lambda array: Slotted([types.SimpleNamespace(array=array)]),
        lambda array: {array: None},
        lambda array: collections.deque([array]),
        lambda array: types.MappingProxyType({0: array}),
        lambda array: functools.partial(print, array),
        lambda array: lambda: array,
        lambda array: lambda default=array: None,
        lambda array: (array for _ in range(1)),
        lambda array: iter([array]),
        lambda array: functools.reduce(lambda inner, _: Slotted(inner), range(5000), array),
    ],
)
def test_a_result_keeps_its_arrays_whatever_holds_them(pool, wrap):
    made = []

    @pool.scope()
    def function():
        made.extend([pool.empty(1), pool.empty(1)])
        return wrap(made[0])

    function()
    assert [array.alive for array in made] == [True, False]


def test_a_result_does_not_keep_what_only_its_class_or_module_holds(pool, monkeypatch):
    @pool.scope()
    def function():
        monkeypatch.setattr(Plain, "scratch", pool.empty(1), raising=False)
        monkeypatch.setitem(globals(), "scratch", pool.empty(1))
        return Plain(None), in_object_array

    function()
    assert (Plain.scratch.alive, globals()["scratch"].alive) == (False, False)


def test_the_search_of_a_result_ends_with_the_scopes_last_array(pool, monkeypatch):
    large, searched, referents = Plain([[] for _ in range(1000)]), [], gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda item: searched.append(item) or referents(item))
    assert pool.scope()(lambda: (pool.empty(1), [large]))()[0].alive
    assert not any(item is large for item in searched)


def steps(pool, made):
    with pool.scope():
        for _ in range(2):
            made.append(pool.empty(1))
            yield
            assert all(array.alive for array in made)


def through_an_exit_stack(pool, made):
    with contextlib.ExitStack() as stack:
        stack.enter_context(pool.scope())
        for _ in range(2):
            made.append(pool.empty(1))
            yield


@contextlib.contextmanager
def wrapped_scope(pool):
    with pool.scope():
        yield


def through_a_context_manager(pool, made):
    with wrapped_scope(pool):
        for _ in range(2):
            made.append(pool.empty(1))
            yield


def delegating(pool, made):
    yield from steps(pool, made)


@pytest.mark.parametrize(
    "generator", [steps, through_an_exit_stack, through_a_context_manager, delegating]
)
def test_a_generators_scope_frees_its_own_arrays_and_not_its_callers(pool, generator):
    made = []
    callers = [pool.empty(1) for _ in generator(pool, made)]
    assert [array.alive for array in callers + made] == [True, True, False, False]


def test_a_generators_scope_holds_nothing_of_the_code_that_resumed_it(pool, no_gc):
    def stage(source):
        for _ in source:
            yield

    async def consumer():
        source, _local = steps(pool, made), pool.empty(1)
        next(source)

    async def main():
        await consumer()
        return pool.stats().live_bytes

    made = []
    next(stage(steps(pool, made)))
    assert (made[0].alive, asyncio.run(main())) == (False, 0)


def test_a_scope_that_a_generator_leaves_open_takes_nothing_more(pool):
    def enter(stack):
        stack.enter_context(pool.scope())
        yield

    def generator():
        with contextlib.ExitStack() as stack:
            yield from enter(stack)
            yield

    assert all(array.alive for array in [pool.empty(1) for _ in generator()])


def test_a_generator_and_its_caller_each_have_their_scope_whichever_is_newer(pool):
    made, callers = [], []
    with pool.scope():
        generator = steps(pool, made)
        next(generator)
        callers.append(pool.empty(1))
    with pool.scope():
        next(generator)
        callers.append(pool.empty(1))
    assert [array.alive for array in callers + made] == [False, False, True, True]
    del generator
    assert not any(array.alive for array in made)


def test_what_a_generator_keeps_goes_to_the_scope_that_resumed_it(pool):
    def generator():
        with pool.scope() as scope:
            while True:
                yield scope.keep(pool.empty(1))

    arrays = generator()
    first = next(arrays)
    with pool.scope():
        second = next(arrays)
    arrays.close()
    assert (first.alive, second.alive) == (True, False)


def test_a_generator_may_end_on_another_thread(pool):
    made = []
    generator = steps(pool, made)
    next(generator)
    thread = threading.Thread(target=list, args=[generator])
    thread.start()
    thread.join()
    assert [array.alive for array in made] == [False, True]


@pytest.mark.parametrize("entered_by", ["itself", "a coroutine that has ended", "a manager"])
def test_an_async_generators_scope_frees_only_its_own_arrays(pool, entered_by):
    @contextlib.asynccontextmanager
    async def manager():
        with pool.scope():
            yield

    async def enter(stack):
        stack.enter_context(pool.scope())

    async def generator():
        async with contextlib.AsyncExitStack() as stack:
            if entered_by == "itself":
                stack.enter_context(pool.scope())
            elif entered_by == "a manager":
                await stack.enter_async_context(manager())
            else:
                await enter(stack)
            for _ in range(2):
                await asyncio.sleep(0)
                made.append(pool.empty(1))
                yield

    async def main():
        return [pool.empty(1) async for _ in generator()]

    made = []
    assert [array.alive for array in asyncio.run(main()) + made] == [True, True, False, False]


def test_a_coroutine_that_is_driven_by_hand_takes_nothing_while_suspended(pool):
    @pool.scope()
    async def coroutine():
        await asyncio.sleep(0)

    running = coroutine()
    running.send(None)
    array = pool.empty(1)
    running.close()
    assert array.alive


def test_a_scope_in_a_context_manager_covers_its_block(pool):
    with wrapped_scope(pool):
        array = pool.empty(1)
    assert not array.alive


def test_tasks_that_start_each_other_retain_no_closed_scope(no_gc):
    pools = []

    async def step(left, done):
        pool = ebbpool.Pool(backend="host")
        pools.append(weakref.ref(pool))
        with pool.scope():
            if left:
                tasks.append(asyncio.create_task(step(left - 1, done)))
            else:
                done.set_result(sum(weak() is not None for weak in pools))

    async def main():
        done = asyncio.get_running_loop().create_future()
        await step(50, done)
        return await done

    tasks = []
    assert asyncio.run(main()) == 1


def test_a_scope_that_is_dropped_while_open_closes_and_frees_nothing(pool):
    with pool.scope():
        dropped = pool.scope().__enter__()
        before = pool.empty(1)
        del dropped
        after = pool.empty(1)
    assert (before.alive, after.alive) == (True, False)


def test_a_scope_cannot_be_entered_twice_at_once(pool):
    scope = pool.scope()
    with scope:
        with pytest.raises(ValueError, match="open already"), scope:
            pass
        first = pool.empty(1)
    with scope:
        second = pool.empty(1)
    assert (first.alive, second.alive, pool.empty(1).alive) == (False, False, True)


@pytest.mark.parametrize("track", ["0", "1"])
def test_an_interrupt_at_any_step_leaves_no_scope_open_and_no_array_behind(python, track):
    program = """
        import itertools, sys, ebbpool
        from ebbpool import _scopes
        pool = ebbpool.Pool()

        def interrupt_at(step):
            steps = itertools.count()

            def profile(frame, event, argument):
                # Where Python looks for signals.
                is_ours = frame.f_globals["__name__"].startswith("ebbpool")
                if is_ours and event in ("call", "c_return") and next(steps) == step:
                    raise KeyboardInterrupt

            sys.setprofile(profile)

        for step in itertools.count():
            made, scopes = [], [pool.scope(), pool.scope()]
            try:
                interrupt_at(step)
                with scopes[0]:
                    made.append(pool.empty(1))
                    with scopes[1]:
                        made.append(pool.empty(1))
                        made.append(pool.empty(1))
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                assert not _scopes.open_scopes.get(), step
            assert pool.stats().live_bytes == 0, step
        assert step > 20
    """
    python(program, EBBPOOL_TRACK=track)


def test_a_generator_cannot_be_decorated(pool):
    with pytest.raises(TypeError, match="generator"):
        pool.scope()(lambda: (yield))


def test_concurrent_tasks_have_scopes_of_their_own(pool):
    @pool.scope()
    async def task(turns):
        scratch = pool.empty(1)
        for _ in range(turns):
            await asyncio.sleep(0)
        assert scratch.alive
        made.append(scratch)
        return pool.empty(1)

    async def main():
        return await asyncio.gather(task(1), task(5))

    made = []
    assert [array.alive for array in (*asyncio.run(main()), *made)] == [True, True, False, False]


def test_a_task_or_thread_that_inherits_a_scope_keeps_its_arrays(pool):
    made = []

    async def child():
        made.append(pool.empty(1))
        await asyncio.sleep(0)
        made.append(pool.empty(1))

    async def main():
        with pool.scope():
            task = asyncio.create_task(child())
            await asyncio.sleep(0)
            work = (lambda: made.append(pool.empty(1)),)
            thread = threading.Thread(target=contextvars.copy_context().run, args=work)
            thread.start()
            thread.join()
            made.insert(0, pool.empty(1))
        await task

    asyncio.run(main())
    assert [array.alive for array in made] == [False, True, True, True]


def test_scopes_may_end_out_of_order(pool):
    first, second = pool.scope().__enter__(), pool.scope().__enter__()
    first.__exit__()
    inside = pool.empty(1)
    second.__exit__()
    assert (inside.alive, pool.empty(1).alive) == (False, True)
