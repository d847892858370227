"""What comes back from a dump is the value, or says that it is not."""

import collections
import dataclasses
import enum
import pathlib
import random

import numpy as np
import pytest

from gradpdb.model import Absent, Failure, Frame, Site, Stop, brief, summarize
from gradpdb.report import dump
from gradpdb.report.dump import container
from gradpdb.runtime import backends

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Settings:
    rate: float
    sizes: list


def random_value(rng, depth=3):
    plain = [None, True, -7, 2**70, -(2**53), 0.1, -0.0, float("inf"), float("nan"), 1 - 2j]
    plain += ["", "naïve \U0001f600\n\x1b", "\udc80", b"\xff\x00", range(1, 9, 2), slice(None, 3)]
    plain += [np.float32(0.1), np.int8(-3), np.True_, np.complex64(1j), frozenset([3])]
    if depth == 0 or rng.random() < 0.4:
        return rng.choice(plain)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    keyed = dict(zip(["absent", 2, (3, "x")], items, strict=False))
    return rng.choice([items, tuple(items), keyed, collections.deque(items)])


def test_plain_values_come_back_equal(reopen):
    rng = random.Random(0)
    variables = {f"v{number}": random_value(rng) for number in range(300)}
    assert repr(reopen(**variables)) == repr(variables)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u4", "i8", "f2", ">f4", "f8", "c8", "c16"])
def test_arrays_come_back_equal(reopen, dtype):
    whole = np.arange(3000).reshape(30, 100).astype(dtype)
    arrays = {"whole": whole, "view": whole.T[::-2], "none": whole[:0], "one": whole[1, 1, ...]}
    arrays["wide"] = np.broadcast_to(whole[0], (3, 100))
    for name, array in reopen(**arrays).items():
        assert type(array) is np.ndarray and brief(array) == brief(arrays[name])
        assert np.array_equal(array, arrays[name])


def test_objects_come_back_as_their_attributes(reopen):
    class Mode(enum.Enum):
        TRAIN = 1

    found = reopen(
        settings=Settings(0.5, [np.ones(2)]),
        pair=Pair(1, 2),
        mode=Mode.TRAIN,
        folder=pathlib.Path("runs/a"),
        np=np,
        random=random,
        function=random_value,
        state={np.float64(1): 1, object(): 2, object(): 3},
    )
    assert (found["settings"].rate, found["settings"].sizes[0].tolist()) == (0.5, [1, 1])
    assert brief(found["settings"]) == "<Settings>"
    assert (found["pair"], found["pair"].right) == ((1, 2), 2)
    assert (found["mode"]._name_, found["folder"], found["np"]) == ("TRAIN", "runs/a", np)
    assert (
        repr([found["random"], found["function"]]) == "[<module random>, <function random_value>]"
    )
    assert list(found["state"].values()) == [1, 2, 3]


def test_saving_runs_none_of_the_programs_code(reopen):
    ran = []
    hooks = ["__repr__", "__str__", "__iter__", "__len__", "__getitem__", "__eq__", "__bool__"]
    hooks += ["__getattribute__", "__float__", "__int__", "__index__", "__array__", "__reduce__"]
    hooks += ["__array_finalize__", "__format__", "items", "keys", "values", "encode"]
    body = {name: lambda *args, name=name: ran.append(name) for name in hooks}
    body |= {name: property(lambda self: ran.append("property")) for name in ("__class__", "shape")}
    bases = {object: (), list: ([1],), tuple: ([1],), dict: ({1: 2},), set: ([1],), str: ("a",)}
    bases |= {bytes: (b"a",), int: (1,), float: (1.0,), complex: (1j,), np.ndarray: ((2,), bool)}
    variables = {f"a_{b.__name__}": type("Trap", (b,), body)(*args) for b, args in bases.items()}
    ran.clear()
    found = reopen(**variables, together=list(variables.values()))
    assert ran == []
    assert (found["a_list"], found["a_dict"], found["a_str"]) == ([1], {1: 2}, "a")


def test_unbounded_values_become_summaries(reopen, path):
    loop, deep, doubled = [], [], [0]
    loop.append(loop)
    for _ in range(100_000):
        deep = [deep]
    for _ in range(50):
        doubled = [doubled] * 900
    found = reopen(
        loop=loop,
        deep=deep,
        doubled=doubled,
        long=list(range(10**6)),
        text="ab " * 10**7,
        number=1 << 10**7,
        endless=iter(int, 1),
        hollow=np.broadcast_to(np.float32(1), (10**6, 10**6)),
        boxed=np.array([object()]),
        last=17,
    )
    assert repr(found["loop"]) == "[<the enclosing list>]"
    assert repr(found["long"]) == "<list of 1000000, not in the dump>"
    assert repr(found["hollow"]) == "<float32[1000000, 1000000], not in the dump>"
    assert {type(found[name]) for name in ("text", "number", "endless", "boxed")} == {Absent}
    assert found["last"] == 17
    assert path.stat().st_size < 1_000_000


def test_the_culprits_arrays_get_room_first(path):
    def frame(**variables):
        return Frame("model.py", 1, "step", locals=variables)

    def array(megabytes):
        return np.full(megabytes * 2**18, megabytes, np.float32)

    early = array(40)
    early[5] = np.nan
    culprit = Site((frame(early=early), frame(own=array(30), small=np.ones(3))))
    culprit.values["operand"] = array(50)
    trail = [Stop("f", "earlier", Site((frame(step=array(20), fits=array(10)),)))]
    dump.save(Failure.build("torch", "filter", "it failed", culprit=culprit, trail=trail), path)
    assert path.stat().st_size <= container.MOST_BYTES

    failure = dump.load(path)
    outer, inner = (each.locals for each in failure.culprit.stack)
    step = failure.sites[0].stack[0].locals
    kept = failure.culprit.values["operand"], inner["own"], inner["small"], step["fits"]
    assert [each[-1] for each in kept] == [50, 30, 1, 10]
    assert isinstance(step["step"], Absent) and step["step"].shape == (20 * 2**18,)
    assert repr(outer["early"]) == (
        "<float32[10485760], over the dump's size limit: "
        "1 NaN, 0 inf, the first at [5], finite values from 40 to 40>"
    )


def test_too_much_text_is_cut_down_to_the_limit(reopen, path, monkeypatch):
    monkeypatch.setattr(container, "MOST_HEADER_BYTES", 100_000)
    found = reopen(step=3, **{f"v{number}": f"{number}é" * 1000 for number in range(100)})
    assert path.stat().st_size <= 100_000
    assert found["step"] == 3


def test_torch_values(reopen):
    torch = pytest.importorskip("torch")
    backends.load("torch")
    import gradpdb

    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    narrow = torch.tensor([1.5, float("nan")], dtype=torch.bfloat16)
    with gradpdb.record():
        found = reopen(model=model, narrow=narrow, meta=torch.ones(2, device="meta"))
    assert np.array_equal(found["model"][0].weight, model[0].weight.detach().numpy())
    assert (brief(found["narrow"]), brief(found["narrow"][:1])) == ("bfloat16[2]", "bfloat16[1]")
    assert brief(found["narrow"] * 2) == "float32[2]"
    assert (found["narrow"][0], summarize(found["narrow"]).nans) == (1.5, 1)
    assert repr(found["meta"]) == "<meta float32[2], not in the dump>"
