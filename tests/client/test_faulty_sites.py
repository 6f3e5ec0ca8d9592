import pytest

from tests.support.runs import flat, simulate, weights
from tests.support.sites import Line
from umbel.common.wire.frames import Status


@pytest.mark.parametrize(("kind", "along"), [("scaled", 10), ("flipped", -10), ("random", 0)])
def test_a_faulty_update_is_ten_times_the_honest_ones_length(kind, along):
    one = {"rounds": 1, "clients.count": 1}
    start, honest, faulty = (
        flat(weights(simulate(one | changes).folder))
        for changes in ({"train.lr": 0}, {}, {"faults.share": 1, "faults.kind": kind})
    )
    honest, faulty = honest - start, faulty - start
    assert float(faulty.norm() / honest.norm()) == pytest.approx(10, rel=1e-3)
    assert float(faulty @ honest / (honest @ honest)) == pytest.approx(along, abs=2 if kind == "random" else 1e-2)


def test_the_median_outlasts_what_ruins_the_mean():
    changes = {"clients.count": 10, "faults.share": 0.2, "rounds": 15, "evaluate.every": 0}
    mean, median = (
        simulate(changes | {"strategy.aggregate": name}).metrics[-1]["test_accuracy"] for name in ("mean", "median")
    )
    assert (mean < 0.5, median > 0.85) == (True, True)


def test_a_real_site_refuses_to_play_a_fault():
    assert Line({"faults.share": 0.5}).join().status is Status.REFUSED
