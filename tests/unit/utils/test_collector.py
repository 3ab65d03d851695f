import gc
import weakref

import pytest

from lightning_pp.utils.collector import catch_up, collecting_only_the_young

pytestmark = pytest.mark.torch_versions  # Those runs have other releases of Python too.


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def thresholds():
    before, enabled = gc.get_threshold(), gc.isenabled()
    gc.enable()
    gc.collect()  # Or a full collection may be due.
    gc.set_threshold(100, 2, 2)
    yield
    gc.set_threshold(*before)
    if not enabled:
        gc.disable()


def test_young_cycles_are_collected_and_nothing_grows_old():
    with collecting_only_the_young():
        before = [generation["collections"] for generation in gc.get_stats()]
        young, kept = weakref.ref(Cycle()), [Cycle() for _ in range(5000)]
        after = [generation["collections"] for generation in gc.get_stats()]
        assert young() is None and after[0] > before[0] and after[1:] == before[1:]
        older = weakref.ref(kept[0])
        del kept
    _ = [[] for _ in range(500)]
    assert older() is None


@pytest.mark.parametrize("early", [False, True])
def test_cycles_do_not_pile_up_when_nothing_is_allocated_between_batches(early):
    refs = []
    for _ in range(30):
        with collecting_only_the_young():
            if early:
                catch_up()
            refs.append(weakref.ref(cycle := Cycle()))
            records = [[] for _ in range(1000)]
            del cycle, records
    assert sum(ref() is not None for ref in refs) <= 2


def test_a_collector_that_is_switched_off_stays_idle():
    with collecting_only_the_young():
        ref, records = weakref.ref(cycle := Cycle()), [[] for _ in range(1000)]
        gc.disable()
        del cycle, records
    with collecting_only_the_young():
        catch_up()
    assert ref() is not None


def test_the_thresholds_come_back_after_an_error():
    with pytest.raises(KeyError), collecting_only_the_young():
        raise KeyError
    assert gc.get_threshold()[:2] == (100, 2)


@pytest.mark.parametrize(("chosen", "expected"), [((50,), (50, 2)), ((50, 7), (50, 7))])
def test_thresholds_that_a_step_sets_stay(chosen, expected):
    with collecting_only_the_young():
        gc.set_threshold(*chosen)
    assert gc.get_threshold()[:2] == expected
