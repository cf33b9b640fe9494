"""numpy, since 1.16."""

from __future__ import annotations

from ..forms import dropped, renamed
from ..rule import Call, Module, Name, Rule

_BUILTINS = dict(bool="bool", int="int", float="float", complex="complex", object="object", str="str", unicode="str")
_RENAMED_IN_2 = dict(
    **dict(Inf="inf", Infinity="inf", infty="inf", PINF="inf", NaN="nan", NAN="nan"),
    **dict(float_="float64", complex_="complex128", cfloat="complex128", singlecomplex="complex64"),
    **dict(longfloat="longdouble", longcomplex="clongdouble", clongfloat="clongdouble", bool8="bool_"),
    **dict(string_="bytes_", bytes0="bytes_", unicode_="str_", str0="str_", object0="object_", void0="void"),
    **dict(int0="intp", uint0="uintp", typeDict="sctypeDict", format_parser="rec.format_parser"),
    **dict(alltrue="all", sometrue="any", product="prod", cumproduct="cumprod", round_="round", mat="asmatrix"),
    **dict(rank="ndim", compare_chararrays="char.compare_chararrays", DataSource="lib.npyio.DataSource"),
    **dict(byte_bounds="lib.array_utils.byte_bounds"),
)
_EXCEPTIONS = "AxisError ComplexWarning ModuleDeprecationWarning RankWarning TooHardError VisibleDeprecationWarning"
_WRITTEN_ANEW = """alen asfarray asscalar cast find_common_type issctype issubclass_ issubsctype maximum_sctype msort
    obj2sctype recfromcsv recfromtxt sctype2char sctypes"""
_PARTS_OF_LIB = """arraypad arraysetops function_base histograms index_tricks nanfunctions polynomial shape_base
    twodim_base type_check ufunclike utils"""
_STACKS = ("stack", "hstack", "vstack", "dstack", "column_stack")
_QUANTILES = ("percentile", "quantile", "nanpercentile", "nanquantile")
_HISTOGRAMS = ("histogram", "histogram2d", "histogramdd")

RULES: list[Rule] = [
    *(Name(f"numpy:{old}", "1.24", f"builtins:{new}", "Python's own type") for old, new in _BUILTINS.items()),
    *(Name(f"numpy:{old}", "2.0", f"numpy:{new}") for old, new in _RENAMED_IN_2.items()),
    Name("numpy:NINF", "2.0", float("-inf"), "`-inf`"),
    Name("numpy:NZERO", "2.0", -0.0, "`-0.0`"),
    Name("numpy:PZERO", "2.0", 0.0, "`0.0`"),
    *(
        Name(f"numpy:{name}", "2.0", f"numpy.exceptions:{name}", "from `numpy.exceptions`")
        for name in _EXCEPTIONS.split()
    ),
    *(Name(f"numpy:{name}", "2.0", name, "Python's module") for name in ("math", "warnings")),
    *(Name(f"numpy:{name}", "2.0", f".numpy:{name}") for name in _WRITTEN_ANEW.split()),
    Name("numpy:in1d", "2.4", ".numpy:in1d"),
    Name("numpy:trapz", "2.4", "numpy:trapezoid"),
    Name("numpy:row_stack", "2.5", "numpy:vstack"),
    Name("numpy:chararray", "2.5", "numpy:char.chararray"),
    *(Name(f"numpy:ndarray.{name}", "2.0", f".numpy:{name}", stub=True) for name in ("itemset", "newbyteorder", "ptp")),
    Name("numpy:ndarray.tostring", "2.3", "numpy:ndarray.tobytes"),
    Name("numpy:generic.tostring", "2.3", lambda scalar: scalar.tobytes()),
    Name("numpy:safe_eval", "2.0", "ast:literal_eval"),
    Name("numpy.lib:pad", "2.0", "numpy:pad"),
    *(Module(f"numpy.lib.{name}", "2.0", "numpy") for name in _PARTS_OF_LIB.split()),
    Module("numpy.linalg.linalg", "2.4", "numpy.linalg"),
    Call("numpy:array", "2.0", "ragged lists, `copy=False`, integers that wrap around", ".numpy:array"),
    Call("numpy:asarray", "2.0", "ragged lists, integers that wrap around", ".numpy:array"),
    Call("numpy:save", "1.24", "ragged lists", ".numpy:save"),
    Call("numpy.random:permutation", "1.24", "ragged lists", ".numpy:permutation"),
    Call("numpy:set_printoptions", "1.16", "`threshold=np.nan`", ".numpy:print_all"),
    Call("numpy:load", "1.16.3", "pickled objects, by `--trust-checkpoints` only", ".numpy:load", first=True),
    Call("numpy:fromstring", "2.3", "binary data", ".numpy:fromstring"),
    Call("numpy:linspace", "1.18", "a float `num`", ".numpy:linspace"),
    Call("numpy:cross", "2.5", "vectors of two components", ".numpy:cross"),
    Call("numpy:sum", "2.4", "a generator", ".numpy:sum_generator"),
    Call("numpy:reshape", "2.4", "`newshape=`", renamed(newshape="shape")),
    Call("numpy:corrcoef", "2.4", "`bias=` and `ddof=`", dropped("bias", "ddof")),
    *(Call(f"numpy:{name}", "1.25", "a generator or a dict's values", ".numpy:stack") for name in _STACKS),
    *(Call(f"numpy:{name}", "2.4", "`interpolation=`", renamed(interpolation="method")) for name in _QUANTILES),
    *(Call(f"numpy:{name}", "1.24", "`normed=`", renamed(normed="density")) for name in _HISTOGRAMS),
]
