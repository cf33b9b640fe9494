"""scipy, since 1.1."""

from __future__ import annotations

from ..rule import Module, Name, Rule

_IMAGES = ("bytescale", "fromimage", "imread", "imresize", "imrotate", "imsave", "toimage")

RULES: list[Rule] = [
    Module("scipy.misc", "2.0", ".scipy_misc", "the functions below"),
    *(Name(f"scipy.misc:{name}", "1.3", f"scipy.special:{name}") for name in ("comb", "factorial", "logsumexp")),
    *(Name(f"scipy.signal:{name}", "1.13", f"scipy.signal.windows:{name}") for name in ("hamming", "hann", "kaiser")),
    Name("scipy:interp", "1.12", "numpy:interp"),
    Name("scipy.integrate:cumtrapz", "1.14", "scipy.integrate:cumulative_trapezoid"),
    Name("scipy.integrate:trapz", "1.14", "scipy.integrate:trapezoid"),
    Name("scipy.integrate:simps", "1.14", ".scipy_integrate:simps"),
    Name("scipy.ndimage:imread", "1.3", ".scipy_misc:imread"),
    *(Name(f"scipy.misc:{name}", "1.3", f".scipy_misc:{name}") for name in _IMAGES),
]
