"""The same random numbers in every run, whether the script seeds nothing, or seeds from the clock."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import multiprocessing
import os
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from shim.check.probe.census import current_line
from shim.torch_private.draws import draw_in_float32


def process_name() -> str:
    """Tells ranks and workers apart, and is the same in every run."""
    return f"{os.environ.get('RANK', '0').zfill(5)}-{multiprocessing.current_process().name}"


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class Replay:
    """The first run notes the seeds of each line. Later runs use those, in order, whatever the line asks for."""

    def __init__(self, folder: Path, seed: int) -> None:
        self._folder, self._seed = folder, seed
        self._noted: dict[Path, Iterator[Any]] = {}

    def seed(self, kind: str, asked: Any) -> Any:
        if not (asked is None or isinstance(asked, int | float | str | bytes) or hasattr(asked, "__index__")):
            return asked  # a generator, or a sequence that was seeded itself
        line = current_line()
        path = self._folder / _digest(process_name(), kind, line)
        if path not in self._noted:
            self._noted[path] = iter(list(_load_all(path)))
        for noted in self._noted[path]:
            return noted
        with path.open("ab") as file:
            if asked is None:  # another for each call, but the same in each check
                place = line and (os.path.relpath(line.file), line.number)
                asked = int(_digest(self._seed, process_name(), kind, place, file.tell())[:8], 16)
            pickle.dump(asked, file)
        return asked

    def cover(self, owner: Any, name: str, keyword: str, place: int = 0) -> None:
        """Replay the argument of `owner.name` that is at `place`, or goes by `keyword`."""
        original: Callable[..., Any] = getattr(owner, name)
        kind = f"{owner.__name__}.{name}"

        @functools.wraps(original)
        def seeded(*args: Any, **kwargs: Any) -> Any:
            asked = args[place] if len(args) > place else kwargs.pop(keyword, None)
            return original(*args[:place], self.seed(kind, asked), *args[place + 1 :], **kwargs)

        setattr(owner, name, seeded)


def _load_all(path: Path) -> Iterator[Any]:
    with contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
        while True:
            yield pickle.load(file)


def checksum() -> int:
    """Of the host's global generators."""
    numpy_random = sys.modules.get("numpy.random")
    states = (random.getstate(), torch.get_rng_state().tolist(), numpy_random and numpy_random.get_state())
    return zlib.crc32(repr(states).encode())


def fix(seed: int, folder: Path) -> None:
    """Seed Python, torch and numpy, and have later seeds replayed from files in `folder`."""
    seed = random.Random(f"{seed} {process_name()}").getrandbits(32)
    replay = Replay(folder, seed)
    random.seed(seed)
    torch.manual_seed(seed)
    replay.cover(random, "seed", "a")
    replay.cover(random.Random, "seed", "a", place=1)
    for owner in (torch, torch.random, torch.cuda):
        replay.cover(owner, "manual_seed", "seed")
    replay.cover(torch.cuda, "manual_seed_all", "seed")
    torch.seed = torch.random.seed = lambda: torch.manual_seed(None).initial_seed()
    if importlib.util.find_spec("numpy"):
        numpy_random = importlib.import_module("numpy.random")
        numpy_random.seed(seed)
        replay.cover(numpy_random, "seed", "seed")
        replay.cover(numpy_random, "default_rng", "seed")
        entropy: Any = numpy_random.bit_generator  # where every generator without a seed gets one
        entropy.randbits = lambda bits: replay.seed("entropy", None)

    draw_in_float32()
    # These take no float32, and draw other dropout masks than the kernel that does.
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
