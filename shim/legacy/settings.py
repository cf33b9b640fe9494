"""What the user asked for, as the launcher passes it on in the environment."""

from __future__ import annotations

import os

#: The last minor release of each major release of torch that has ended.
_LAST_MINOR = {0: 4, 1: 13}


def parse_torch_version(text: str) -> tuple[int, int]:
    """The major and minor number of a release of torch. Raises ValueError for anything else.

    Args:
        text: A version as it stands in a requirements file, such as "1.4", "1.7.1+cu110" or "torch==1.4.0".
    """
    parts = text.strip().lower().removeprefix("torch").lstrip("=v ").partition("+")[0].split(".")
    numbers = parts[:2]
    if len(parts) > 1 and all(parts) and all(part.isdecimal() for part in numbers):
        major, minor = map(int, numbers)
        has_patch = len(parts) == 2 or parts[2][0] in "0123456789x*"
        if has_patch and major <= 2 and minor <= _LAST_MINOR.get(major, minor) and (major, minor) >= (0, 4):
            return major, minor
    raise ValueError(
        f"{text!r} is not a release of torch. Give the one that the script was written for, such as 1.4 or 1.7.1: "
        "0.4, 1.0 to 1.13, or 2.0 and later."
    )


def old_torch() -> tuple[int, int] | None:
    """The release that `--torch` named, if it was given."""
    text = os.environ.get("SHIM_LEGACY_TORCH")
    try:
        return parse_torch_version(text) if text else None
    except ValueError as error:
        raise ValueError(f"SHIM_LEGACY_TORCH: {error}") from None


def trusts_checkpoints() -> bool:
    return os.environ.get("SHIM_TRUST_CHECKPOINTS") == "1"
