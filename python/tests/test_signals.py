"""Signal handlers that raise while the pool runs Python's collector or a callback."""

import ctypes
import functools
import gc
import signal
import sys
import threading
import weakref

import pytest

import ebbpool

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("no_gc")

# Unlike `signal.raise_signal`, it leaves the handler to the next Python code that runs.
send = ctypes.PyDLL(None)["raise"]


class StopError(Exception):
    pass


def stop(*_):
    raise StopError


def stop_once(number, frame):
    del frame
    signal.signal(number, signal.SIG_IGN)
    stop()


class Stopper:
    def __call__(self, *_):
        raise StopError

    def method(self, *_):
        raise StopError


@pytest.fixture(autouse=True)
def dropped(monkeypatch):
    """The types of the exceptions that reach `sys.unraisablehook`."""
    types = []

    def hook(report):
        types.append(report.exc_type)

    monkeypatch.setattr(sys, "unraisablehook", hook)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    yield types
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert sys.unraisablehook is hook


class Garbage:
    def __init__(self, array=None, last_words=lambda: None):
        self.cycle, self.array, self.last_words = self, array, last_words

    def __del__(self):
        self.last_words()


def send_usr1(*_):
    send(signal.SIGUSR1)
    (lambda: None)()


def in_a_finalizer(pool):
    Garbage(last_words=send_usr1)


def in_a_weak_references_callback(pool):
    weakref.finalize(Garbage(), send_usr1)


def in_a_generators_cleanup(pool):
    def generator():
        try:
            yield
        finally:
            send_usr1()

    next(Garbage(generator()).array)


def with_no_finalizer_to_land_in(pool):
    class Sender:
        __del__ = staticmethod(functools.partial(send, signal.SIGUSR1))

    cycle = [Sender()]
    cycle.append(cycle)


def in_a_callback(pool):
    cache = [pool.empty(20 * MIB, "uint8")]
    pool.on_out_of_memory(send_usr1)
    pool.on_out_of_memory(lambda _: cache.clear())


def allocate_over_garbage(pool):
    cycle = [pool.empty(20 * MIB, "uint8")]
    cycle.append(cycle)
    del cycle
    pool.empty(50 * MIB, "uint8")


@pytest.mark.parametrize(
    "arrange",
    [
        in_a_finalizer,
        in_a_weak_references_callback,
        in_a_generators_cleanup,
        with_no_finalizer_to_land_in,
        in_a_callback,
    ],
)
@pytest.mark.parametrize(
    ("handler", "raised"),
    [
        (stop, StopError),
        (lambda *_: sys.exit(143), SystemExit),
        (signal.default_int_handler, KeyboardInterrupt),
    ],
)
def test_a_handlers_exception_reaches_the_program(pool, dropped, arrange, handler, raised):
    signal.signal(signal.SIGUSR1, handler)
    arrange(pool)
    with pytest.raises(raised):
        allocate_over_garbage(pool)
    stats = pool.stats()
    assert (dropped, stats.failed_allocations, stats.live_bytes) == ([], 0, 0)


@pytest.mark.parametrize(
    "handler", [stop_once, Stopper(), Stopper().method, functools.partial(Stopper(), "why")]
)
def test_a_handler_may_be_any_callable(pool, handler):
    signal.signal(signal.SIGUSR1, handler)
    in_a_finalizer(pool)
    with pytest.raises(StopError):
        allocate_over_garbage(pool)


def test_a_handler_runs_once_and_its_exception_outranks_out_of_memory(pool):
    runs, _full = [], pool.empty(60 * MIB, "uint8")
    signal.signal(signal.SIGUSR1, lambda *_: (runs.append(1), stop()))
    in_a_finalizer(pool)
    with pytest.raises(StopError):
        pool.empty(10 * MIB, "uint8")
    assert runs == [1]


def test_two_signals_in_one_collection_both_arrive(pool):
    signal.signal(signal.SIGUSR1, stop)
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit(143))
    in_a_finalizer(pool)
    Garbage(last_words=lambda: signal.raise_signal(signal.SIGUSR2))
    with pytest.raises(SystemExit) as caught:
        try:
            allocate_over_garbage(pool)
        except StopError:
            pool.stats()
    assert isinstance(caught.value.__context__, StopError)


def test_other_exceptions_and_those_that_were_caught_stay_out_of_the_program(pool, dropped):
    def catch():
        with pytest.raises(StopError):
            send_usr1()

    signal.signal(signal.SIGUSR1, stop)
    for last_words in (catch, sys.exit, lambda: 1 / 0):
        Garbage(last_words=last_words)
    allocate_over_garbage(pool)
    assert dropped == [SystemExit, ZeroDivisionError]


def test_the_hooks_of_two_threads_may_end_in_either_order(pool):
    other, inside, go_on = ebbpool.Pool("4MiB", backend="host"), *(threading.Event() for _ in "ab")
    caches = [other.workspace("4MiB")], [pool.workspace("64MiB")]
    other.on_out_of_memory(lambda _: (inside.set(), go_on.wait(), caches[0].clear()))
    thread = threading.Thread(target=other.empty, args=[1])
    pool.on_out_of_memory(lambda _: (thread.start(), inside.wait(), caches[1].clear(), send_usr1()))
    signal.signal(signal.SIGUSR1, stop)
    try:
        with pytest.raises(StopError):
            pool.empty(1)
    finally:
        go_on.set()
        thread.join()


def test_an_early_collection_passes_it_on_too(pool):
    thresholds = gc.get_threshold()
    signal.signal(signal.SIGUSR1, stop)
    gc.set_threshold(2**30)
    gc.enable()
    in_a_finalizer(pool)
    try:
        with pytest.raises(StopError):
            pool.empty(60 * MIB, "uint8")
    finally:
        gc.set_threshold(*thresholds)
    assert (pool.stats().collections, pool.stats().early_collections) == (1, 1)
