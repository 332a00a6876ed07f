"""Arrays that are pickled to other processes, on a GPU if there is one."""

import copy
import multiprocessing
import pickle
import time
from contextlib import contextmanager

import numpy as np
import pytest

import ebbpool
import standin_driver
from needs import need_cuda

MIB = 1 << 20


@pytest.fixture(params=["host", "cuda"])
def pool(request):
    if request.param == "cuda":
        need_cuda()
    return ebbpool.Pool("64MiB", backend=request.param)


def obey(orders, answers):
    """Keeps each array that it is sent, and does to them as it is told."""
    arrays = []
    while (order := orders.get()) is not None:
        if isinstance(order, ebbpool.Array):
            arrays.append(order)
        elif order == "close":
            arrays.clear()
        elif order != "read":
            for index in range(len(arrays)):
                arrays[index].fill(order)
        del order
        answers.put([np.unique(array.to_numpy()).tolist() for array in arrays])


@contextmanager
def receiver(method="spawn"):
    context = multiprocessing.get_context(method)
    orders, answers = context.Queue(), context.Queue()
    process = context.Process(target=obey, args=(orders, answers), daemon=True)
    process.start()

    def ask(order):
        orders.put(order)
        del order
        return answers.get(timeout=60)

    try:
        yield ask, process
    finally:
        process.kill()
        process.join()


def wait_until_nothing_is_live(pool):
    deadline = time.monotonic() + 60
    while pool.stats().live_bytes:
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_queue_shares_the_memory_until_the_receiver_closes_it(pool, method):
    if (pool.backend, method) == ("cuda", "fork"):
        pytest.skip("CUDA does not survive a fork")
    with receiver(method) as (ask, _):
        array = pool.zeros(8 * MIB, "uint8")
        assert (ask(array[1:]), ask(5)) == ([[0]], [[5]])
        assert array[:3].to_numpy().tolist() == [0, 5, 5]
        assert not array.free()
        pool.empty(56 * MIB, "uint8").fill(9)
        assert (pool.trim().held_bytes, ask("read")) == (8 * MIB, [[5]])
        ask("close")
        assert pool.trim().held_bytes == 0


def test_the_memory_comes_back_when_the_receiver_is_killed(pool):
    with receiver() as (ask, process):
        ask(pool.zeros(MIB, "uint8"))
        assert pool.stats().live_bytes == MIB
        process.kill()
        wait_until_nothing_is_live(pool)


def test_a_workers_result_outlives_the_worker():
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        result = workers.apply(ebbpool.from_numpy, ([1, 2, 3],))
    assert result.to_numpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a.T,
        lambda a: a[::-1, 1::2],
        lambda a: a[2, 3, ...],
        lambda a: a[3:3],
        lambda a: a[1:2].view("uint8"),
        lambda a: a[None, :, ::-3],
    ],
)
def test_a_view_keeps_its_layout(pool, view):
    source = np.arange(24, dtype="float32").reshape(4, 6)
    sent = view(pool.from_numpy(source))
    got = pickle.loads(pickle.dumps(sent))
    assert (got.dtype, got.__dlpack_device__()) == (sent.dtype, sent.__dlpack_device__())
    np.testing.assert_array_equal(got.to_numpy(), view(source), strict=True)


def test_an_array_of_no_bytes_can_be_sent(pool):
    assert pickle.loads(pickle.dumps(pool.empty((0, 3)))).to_numpy().shape == (0, 3)


def test_a_pickle_keeps_the_memory_for_one_load_and_is_stale_after_the_last_reference(pool):
    array = pool.from_numpy([1, 2])
    message = pickle.dumps(array)
    pickle.loads(message).free()
    with pickle.loads(message) as second:
        assert not array.free()
        assert second.to_numpy().tolist() == [1, 2]
    wait_until_nothing_is_live(pool)
    with pytest.raises(ValueError, match=r"stale.*freed"):
        pickle.loads(message)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_cancelled_pickle_keeps_no_memory(pool, protocol):
    other = pickle.dumps(pool.zeros(MIB, "uint8"), protocol)
    message = pickle.dumps([pool.zeros(MIB, "uint8"), bytes(64), "€", pool.zeros(4)], protocol)
    assert [ebbpool.cancel_pickle(message) for _ in range(2)] == [2, 0]
    assert pool.stats().live_bytes == MIB
    with pytest.raises(ValueError, match="stale"):
        pickle.loads(message)
    with pickle.loads(other):
        assert ebbpool.cancel_pickle(other) == 0


def test_a_pickle_of_a_process_that_has_ended_is_stale(python):
    message = python("import ebbpool, pickle; print(pickle.dumps(ebbpool.zeros(3)).hex())")
    with pytest.raises(ValueError, match=r"stale.*has ended"):
        pickle.loads(bytes.fromhex(message))


@pytest.mark.parametrize("default", ["host", "cuda"])
def test_an_array_arrives_on_its_own_backend_whichever_is_the_default(default, python, tmp_path):
    program = """
        import ebbpool, pickle
        for backend in ("host", "cuda"):
            sent = ebbpool.Pool(backend=backend).from_numpy([1, 2])
            got = pickle.loads(pickle.dumps(sent))
            assert got.__dlpack_device__() == sent.__dlpack_device__()
            assert got.to_numpy().tolist() == [1, 2]
    """
    python(program, EBBPOOL_BACKEND=default, LD_LIBRARY_PATH=str(standin_driver.build(tmp_path)))


def test_what_cannot_be_sent_says_why(pool):
    array = pool.zeros(4)
    for refused, error, words in [
        (pickle.loads(pickle.dumps(array)), ValueError, "copy it"),
        (ebbpool.Pool(backend=pool.backend, legacy_ipc=True).zeros(4), ebbpool.Error, "legacy_ipc"),
    ]:
        with pytest.raises(error, match=words):
            pickle.dumps(refused)
    for duplicate in (copy.copy, copy.deepcopy):
        with pytest.raises(TypeError, match="not copied"):
            duplicate(array)
    array.free()
    with pytest.raises(ebbpool.UseAfterFreeError):
        pickle.dumps(array)


@pytest.mark.parametrize(
    ("field", "value"), [(0, b"short"), (2, [5]), (3, [2]), (3, [-1]), (3, []), (4, 8), (4, -8)]
)
def test_a_damaged_pickle_reaches_no_other_memory(pool, field, value):
    rebuild, (gpu, fields) = pool.zeros(4).__reduce__()
    with pytest.raises(ValueError, match="damaged"):
        rebuild(gpu, (*fields[:field], value, *fields[field + 1 :]))
