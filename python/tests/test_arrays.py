import random
import weakref

import numpy as np
import pytest

import ebbpool

DTYPES = ["bool", "float16", "float32", "float64", "complex64", "complex128"] + [
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0,), (5,), (3, 0, 2), (2, 3, 4)])
def test_every_dtype_and_shape_makes_the_round_trip(pool, shape, dtype):
    host = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    array = pool.from_numpy(host)
    assert (array.shape, array.ndim, array.size) == (host.shape, host.ndim, host.size)
    assert array.nbytes == host.nbytes == pool.stats().live_bytes
    np.testing.assert_array_equal(array.to_numpy(), host, strict=True)
    np.testing.assert_array_equal(np.from_dlpack(array), host, strict=True)
    array.fill(1)
    np.testing.assert_array_equal(array.to_numpy(), np.ones(shape, dtype), strict=True)


def test_a_dtype_has_numpys_spellings(pool):
    for spelling in (None, float, "f8", np.float64, np.dtype("float64")):
        assert pool.empty([np.int64(2)], spelling).dtype == np.float64
    assert pool.from_numpy(np.array([1, 2], ">i4")).to_numpy().tolist() == [1, 2]


def test_zeros_clears_used_memory(pool):
    pool.from_numpy(np.ones(100)).free()
    assert not pool.zeros(100).to_numpy().any()


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "words"),
    [
        (-1, "uint8", ValueError, "negative"),
        ((-2, -2), "uint8", ValueError, "negative"),
        ((2**32, 2**32), "uint8", ValueError, "too large"),
        (2**61, "float64", ValueError, "too large"),
        (2**64, "uint8", ValueError, "too large"),
        ((1,) * 65, "uint8", ValueError, "64 axes"),
        (1.5, "uint8", TypeError, "integer"),
        (1, object, ValueError, "dtype object"),
        (1, [("x", "i4")], ValueError, "dtype"),
        (1, ">f4", ValueError, "dtype >f4"),
        (1, "nonsense", ValueError, "nonsense"),
    ],
)
def test_a_bad_request_names_its_fault(pool, shape, dtype, error, words):
    with pytest.raises(error, match=words):
        pool.empty(shape, dtype)


def random_key(chance, shape):
    def bound(length):
        return chance.choice([None, None, chance.randint(-length - 1, length + 1)])

    def item(length):
        if chance.random() < 0.2:
            return chance.randrange(-length, length)
        return slice(bound(length), bound(length), chance.choice([1, 1, 2, -1, -3, 2**62]))

    key = [item(length) for length in shape]
    start = chance.randint(0, len(key))
    key[start : start + chance.randint(0, 2)] = [...]
    key.insert(chance.randint(0, len(key)), None)
    return tuple(key)


@pytest.mark.parametrize("shape", [(4, 5, 6), (3, 2, 20_000)])
def test_views_read_and_write_what_numpys_do(pool, shape):
    chance, host = random.Random(0), np.arange(np.prod(shape), dtype="int32").reshape(shape)
    array = pool.from_numpy(host)
    for turn in range(300):
        key = random_key(chance, shape)
        order = chance.sample(range(host[key].ndim), host[key].ndim)
        view, expected = array[key].transpose(order), host[key].transpose(order)
        np.testing.assert_array_equal(view.to_numpy(), expected, strict=True)
        np.testing.assert_array_equal(np.from_dlpack(view), expected, strict=True)
        if expected.size < 1000:
            fresh = np.arange(expected.size, dtype="int32").reshape(expected.shape) + turn
            if turn % 3 == 0:
                view.fill(turn)
            else:
                view.copy_from(fresh if turn % 3 == 1 else pool.from_numpy(fresh))
            expected[...] = fresh if turn % 3 else turn
            assert np.array_equal(array.to_numpy(), host)


@pytest.mark.parametrize("key", [4, -5, 2**70, (0, 0, 0), (..., ...), [0], True, 0.5])
def test_a_bad_index_is_refused(pool, key):
    with pytest.raises(IndexError):
        pool.empty((4, 4))[key]


def test_reshape_transpose_and_view_share_the_bytes(pool):
    host = np.arange(24, dtype="int32")
    array = pool.from_numpy(host)
    for change in (
        lambda x: x[4:].reshape(2, -1),
        lambda x: x.reshape((2, 3, 4)).transpose(1, -1, 0),
        lambda x: x.reshape(4, 6).T.view("float32"),
        lambda x: x.reshape(4, 6)[::2].view("int64"),
        lambda x: x.view("uint8"),
    ):
        assert change(array).strides == change(host).strides
        np.testing.assert_array_equal(change(array).to_numpy(), change(host), strict=True)
    assert pool.stats().allocations == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: x.reshape(5, -1), "cannot take"),
        (lambda x: x.reshape(-1, 0), "any length"),
        (lambda x: x.T.reshape(-1), "contiguous"),
        (lambda x: x.transpose(0, 0), "once"),
        (lambda x: x.T.view("uint8"), "contiguous"),
        (lambda x: x[:, :3].view("int64"), "whole number"),
        (lambda x: x[:, 1:3].view("int64"), "aligned"),
        (lambda x: x.copy_from(x[1:]), "must match"),
        (lambda x: x.copy_from(np.zeros(3)), "shape"),
        (lambda x: x.fill([1, 2]), "one value"),
    ],
)
def test_an_impossible_change_says_why(pool, change, words):
    with pytest.raises(ValueError, match=words):
        change(pool.empty((4, 4), "int32"))


def test_a_copy_may_overlap(pool):
    array = pool.from_numpy(np.arange(5))
    array[1:].copy_from(array[:-1])
    array.copy_from(array[::-1])
    assert array.to_numpy().tolist() == [3, 2, 1, 0, 0]


@pytest.mark.parametrize("use", [bool, len, lambda array: len(list(array))])
@pytest.mark.parametrize("values", [0, 3, [0], [[0.5]], [np.nan], [1j], [False], [0, 0], [[1, 2]]])
def test_truth_length_and_iteration_are_numpys(pool, use, values):
    def outcome(array):
        try:
            return use(array)
        except (TypeError, ValueError) as error:
            return type(error)

    assert outcome(pool.from_numpy(values)) == outcome(np.array(values))


def test_truth_is_that_of_the_viewed_element_and_an_empty_array_has_none(pool):
    array = pool.from_numpy([0, 5, 0])
    assert [bool(element) for element in array] == [False, True, False]
    assert len(array[:0]) == 0
    with pytest.raises(ValueError, match="0 elements is ambiguous"):
        bool(array[:0])


def test_numpy_does_not_copy_unasked(pool):
    with pytest.raises(TypeError, match="to_numpy"):
        np.asarray(pool.empty(3))


def test_memory_returns_with_the_last_reference(pool):
    array = pool.from_numpy(np.arange(10))
    view, weak = array[:3], weakref.ref(array)
    assert (array.free(), array.alive, view.to_numpy().tolist()) == (False, False, [0, 1, 2])
    assert (view.free(), view.free()) == (True, False)
    del array, view
    pool.empty(1)
    with pool.workspace("1KiB") as scratch:
        assert scratch.nbytes == pool.stats().live_bytes == 1024
    assert (weak(), pool.stats().live_bytes, pool.stats().frees) == (None, 0, 3)


USES = (
    "a.shape a.strides a.dtype a.ndim a.size a.nbytes a.readonly a.T a.ptr a.ptr_on() a[0] len(a) "
    "a.reshape(-1) a.transpose() a.view() a.fill(0) a.copy_from(0) a.to_numpy() a.__enter__() "
    "a.__dlpack__() a.__dlpack_device__() a.__cuda_array_interface__ np.asarray(a) "
    "pool.empty(4).copy_from(a) pool.from_dlpack(a) bool(a) iter(a)"
)


@pytest.mark.parametrize("use", USES.split())
def test_every_use_of_a_dead_array_raises(pool, use):
    array = pool.empty(4)
    array.free()
    assert "freed" in repr(array)
    with pytest.raises(ebbpool.UseAfterFreeError, match="track=True"):
        eval(use, {"a": array, "np": np, "pool": pool})


def test_tracking_names_the_line_of_the_first_free(python):
    program = """import ebbpool
a = ebbpool.empty(1)
a.free()
a.free()
with ebbpool.scope():
    b = ebbpool.empty(1)
for dead in a, b:
    try:
        dead.shape
    except ebbpool.UseAfterFreeError as error:
        print(error)
"""
    lines = python(program, EBBPOOL_TRACK="1").splitlines()
    assert lines == [f"this array was freed at <string>:{line}, in <module>" for line in (3, 5)]


def test_a_bare_pointer_leaves_the_memory_to_the_finalizer(pool):
    array = pool.empty(4)
    assert not hasattr(array, "__cuda_array_interface__")
    assert array.ptr + 8 == array[1:].ptr
    assert (array.free(), array.alive, pool.stats().live_bytes) == (False, False, 32)
    del array
    assert pool.stats().live_bytes == 0


def test_a_pointer_for_one_stream_keeps_the_eager_free(pool):
    array = pool.empty(4)
    assert array.ptr_on(ebbpool.Stream(pool)) + 8 == array[1:].ptr_on(write=False)
    assert array.free()
