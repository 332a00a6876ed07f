import asyncio
import contextvars
import threading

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
