"""The third-party packages that each downstream test file needs. Standard library only: the noxfile reads this.

Each list is installed with ``uv pip install --no-deps --target DIR`` and put on PYTHONPATH, over an environment
that has torch, NumPy, scikit-learn, tqdm and pytest. So it is complete apart from those and their dependencies,
and torch is installed once.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Environment:
    requirements: tuple[str, ...]
    tests: str  #: the test file, relative to the repository root


_CATALYST = ("protobuf==7.37.1", "pyyaml==6.0.5", "tensorboardx==2.6.5")
_ACCELERATE = (
    "accelerate==1.16.0",
    "certifi==2026.10.19.post1",
    "charset-normalizer==3.5.3",
    "huggingface-hub==0.36.2",
    "idna==3.22",
    "psutil==7.2.2",
    "requests==2.34.2",
    "safetensors==0.8.0",
    "urllib3==2.8.1",
)

ENVIRONMENTS: dict[str, Environment] = {
    "catalyst-22.4": Environment(
        ("catalyst==22.4", "hydra-slayer==0.5.0", *_CATALYST, *_ACCELERATE),
        "matrix/downstream/test_catalyst_22.py",
    ),
    "catalyst-21.12": Environment(
        ("catalyst==21.12", "hydra-slayer==0.5.0", "six==1.17.0", *_CATALYST),
        "matrix/downstream/test_catalyst_21.py",
    ),
    "catalyst-20.12": Environment(
        ("catalyst==20.12", "six==1.17.0", *_CATALYST),
        "matrix/downstream/test_catalyst_20.py",
    ),
    "transformers-4.57": Environment(
        ("transformers==4.57.6", "pyyaml==6.0.5", "regex==2026.12.23", "tokenizers==0.22.2", *_ACCELERATE),
        "matrix/downstream/test_transformers.py",
    ),
}
