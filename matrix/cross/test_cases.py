"""The default run holds what the documentation says it does."""

import itertools
from collections import Counter

from matrix.cross.axes import AXES, SITE_AXES, TOPOLOGIES, Case, sites
from matrix.cross.cases import apex_cases, cases


def pairs(axes):
    return itertools.combinations(sorted(axes.items()), 2)


def test_all_of_apexs_cases_are_in_the_default_run():
    apex = set(apex_cases())
    assert len(apex) == 1344
    assert Counter(case.topology for case in apex) == {"2m2l1o": 240, "3m2l1o": 432, "2m2l2o": 240, "3m2l2o": 432}
    assert apex <= set(cases())


def test_every_pair_of_axis_values_is_in_the_default_run():
    wanted = set()
    for one, other in itertools.combinations(sorted(AXES), 2):
        wanted.update(((one, a), (other, b)) for a in AXES[one] for b in AXES[other])
    for topology in TOPOLOGIES:  # it decides which sites exist
        for site, axis in itertools.product(sites(topology), AXES.keys() - {"topology"}):
            for value in set(AXES[axis]) - {"clean"}:
                wanted.update(pairs({"topology": topology, axis: value, **site}))
    assert {axis for pair in wanted for axis, _ in pair} == AXES.keys() | SITE_AXES.keys()
    assert not wanted - {pair for case in cases() for pair in pairs(case.axes)}


def test_ids_are_unique_and_more_rounds_only_add_cases():
    few, many = cases(), cases(rounds=2)
    assert set(few) | set(apex_cases("plain")) < set(many)
    assert len({case.id for case in many}) == len(many)
    assert few == cases()


def test_an_id_names_every_axis():
    case = Case(*(values[1] for values in AXES.values()), iteration=0, loss=1, model=2, dtype="half")
    assert case.id == (
        "3m2l1o-O1-FusedSGD_unmaterialized-plain-add_group-zero_model-scaler_per_loss-preset_scale-cast_by_hand-"
        "accumulate-torch_clip-dict-inf_iter0_loss1_model2_half"
    )
