import threading
import weakref

import numpy as np
import pytest


class Legacy:
    """A producer from before versioned capsules."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("form", [Legacy, lambda array: array])
def test_a_freed_array_lives_on_in_its_slice_and_its_export(pool, form):
    array = pool.from_numpy(np.arange(100))
    part, exported = array[10:20], [np.from_dlpack(form(array))]
    assert not array.free()
    pool.zeros(100, "int64")
    assert part.to_numpy().tolist() == list(range(10, 20))
    assert not part.free()
    pool.zeros(100, "int64")
    assert exported[0].tolist() == list(range(100))
    thread = threading.Thread(target=exported.clear)
    thread.start()
    thread.join()
    del array, part
    assert (pool.stats().live_bytes, pool.stats().frees) == (0, 3)


@pytest.mark.parametrize(("version", "name"), [(None, "dltensor"), ((1, 2), "dltensor_versioned")])
def test_a_capsule_that_nobody_takes_drops_its_reference(pool, version, name):
    capsule = pool.empty(1).__dlpack__(max_version=version, stream=-1)
    assert f'"{name}"' in repr(capsule)
    assert pool.stats().live_bytes == 8
    del capsule
    assert pool.stats().live_bytes == 0


def test_an_export_shares_unless_a_copy_is_asked_for(pool):
    array = pool.zeros(2)
    np.from_dlpack(array)[0] = 1
    np.from_dlpack(array, copy=True)[1] = 1
    assert array.to_numpy().tolist() == [1, 0]
    with pytest.raises(BufferError):
        array.__dlpack__(dl_device=(2, 0))


@pytest.mark.parametrize("form", [Legacy, lambda array: array])
def test_an_import_shares_the_memory_and_never_frees_it(pool, form):
    host = np.arange(12).reshape(3, 4).copy()
    array, weak = pool.from_dlpack(form(host[::-1, 1::2])), weakref.ref(host)
    row = array[0]
    row.fill(-1)
    assert host[2].tolist() == [8, -1, 10, -1]
    del host
    assert array.to_numpy().tolist() == [[-1, -1], [5, 7], [1, 3]]
    assert (array.free(), weak() is None) == (False, False)
    assert (row.free(), weak() is None) == (False, True)
    assert pool.stats().allocations == 0


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_an_import_may_have_no_axis_or_no_element(pool, shape):
    host = np.ones(shape)
    np.testing.assert_array_equal(pool.from_dlpack(host).to_numpy(), host, strict=True)


def test_read_only_memory_stays_so(pool):
    view = pool.from_dlpack(np.broadcast_to(np.arange(3), (2, 3)))[:, 1:]
    assert view.readonly
    assert view.to_numpy().tolist() == [[1, 2], [1, 2]]
    assert not np.from_dlpack(view).flags.writeable
    for write in (lambda: view.fill(0), lambda: view.copy_from(0), view.ptr_on):
        with pytest.raises(ValueError, match="read-only"):
            write()
    with pytest.raises(BufferError, match="read-only"):
        view.__dlpack__()


def test_what_cannot_be_wrapped_is_refused(pool):
    with pytest.raises(TypeError, match="DLPack"):
        pool.from_dlpack([1])
    source, capsule = Legacy(np.ones(1)), np.ones(1).__dlpack__()
    source.__dlpack__ = lambda: capsule
    pool.from_dlpack(source)
    with pytest.raises(ValueError, match="unused"):
        pool.from_dlpack(source)
    source.__dlpack_device__ = lambda: (2, 0)
    with pytest.raises(ValueError, match="from_numpy"):
        pool.from_dlpack(source)


@pytest.mark.parametrize("between", ["np.from_dlpack", "lambda array: array[:]"])
def test_a_long_chain_of_round_trips_is_freed_on_a_small_stack(python, between):
    program = f"""
        import threading, numpy as np, ebbpool
        pool, between = ebbpool.Pool(), {between}
        chain = [pool.zeros(4)]
        for _ in range(20_000):
            chain[0] = pool.from_dlpack(between(chain[0]))
        print(pool.stats().live_bytes)
        threading.stack_size(256 << 10)
        thread = threading.Thread(target=chain.clear)
        thread.start()
        thread.join()
        print(pool.stats().live_bytes)
    """
    assert python(program) == "32\n0\n"
