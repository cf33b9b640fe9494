"""Which points of the cross product a run visits. The whole product has tens of millions."""

import itertools
import random
from collections.abc import Iterator

from matrix.cross.axes import AXES, Case, sites

#: Crossed in full in each round. The other axes are drawn.
MAIN_AXES = ("topology", "level", "optimizer", "kernels", "event")


def apex_cases(kernels: str = "extension") -> Iterator[Case]:
    """The combinations in Apex's own tests of FusedSGD, which poison only the levels with a dynamic scale."""
    for topology, level, optimizer, zeroing, scalers in itertools.product(
        ("2m2l1o", "3m2l1o", "2m2l2o", "3m2l2o"),
        ("O0", "O1", "O2", "O3"),
        ("FusedSGD", "FusedSGD_unmaterialized"),
        AXES["zeroing"],
        AXES["scalers"],
    ):
        plain = ("preset_scale", "cast_by_hand", "one_pass", "no_clip", "list")
        common = (topology, level, optimizer, kernels, "no_event", zeroing, scalers, *plain)
        yield Case(*common, "clean")
        if level in ("O1", "O2"):
            yield from (Case(*common, "inf", **site) for site in sites(topology, iterations=(0, 1)))


def drawn_cases(seed: int) -> Iterator[Case]:
    """One case for each combination of MAIN_AXES."""
    draw = random.Random(seed).choice
    for values in itertools.product(*(AXES[axis] for axis in MAIN_AXES)):
        main = dict(zip(MAIN_AXES, values, strict=True))
        while True:
            rest = {axis: draw(choices) for axis, choices in AXES.items() if axis not in main}
            site = {} if rest["poison"] == "clean" else draw(sites(main["topology"]))
            if (case := Case(**main, **rest, **site)).possible:
                yield case
                break


def cases(rounds: int = 1) -> list[Case]:
    """Apex's cases and `rounds` draws. More rounds only add cases, among them Apex's on the plain kernels."""
    apex = map(apex_cases, AXES["kernels"][:rounds])
    return list(dict.fromkeys(itertools.chain(*apex, *map(drawn_cases, range(rounds)))))
