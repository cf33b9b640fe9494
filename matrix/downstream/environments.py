"""The third-party packages that each downstream test file needs. Standard library only: the noxfile reads this.

Each list is installed with ``uv pip install --no-deps --target DIR`` and put on PYTHONPATH, over an environment
that has the project's `test` extra. So it is complete apart from those packages and their dependencies,
and torch is installed once.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Environment:
    requirements: tuple[str, ...]
    tests: str  #: the test file, relative to the repository root
    torchvision: bool = False  #: installed beside torch, whose release decides its own


_CATALYST = ("protobuf==7.37.1", "pyyaml==6.0.5", "tensorboardx==2.6.5")
_REQUESTS = (
    "requests==2.34.2",
    "certifi==2026.10.19.post1",
    "charset-normalizer==3.5.3",
    "idna==3.22",
    "urllib3==2.8.1",
)
_ACCELERATE = ("accelerate==1.16.0", "huggingface-hub==0.36.2", "psutil==7.2.2", "safetensors==0.8.0", *_REQUESTS)
_TOKENIZERS = ("regex==2026.12.23", "tokenizers==0.22.2")
_RICH = ("rich==15.0.0", "markdown-it-py==4.4.0", "mdurl==0.1.2")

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
        ("transformers==4.57.6", "pyyaml==6.0.5", *_TOKENIZERS, *_ACCELERATE),
        "matrix/downstream/test_transformers.py",
    ),
    "transformers-2.11": Environment(
        (
            "transformers==2.11.0",
            "click==8.5.1",
            "sacremoses==0.2.0",
            "sentencepiece==0.2.3",
            "six==1.17.0",
            *_TOKENIZERS,
            *_REQUESTS,
        ),
        "matrix/downstream/test_transformers_2.py",
    ),
    "timm-0.3": Environment(("timm==0.3.4", "pyyaml==6.0.5"), "matrix/downstream/test_timm.py", torchvision=True),
    "lightning-1.9": Environment(
        (
            "pytorch-lightning==1.9.5",
            "lightning-utilities==0.15.3",
            "pyyaml==6.0.5",
            "setuptools==80.9.0",  # for pkg_resources
            "torchmetrics==1.9.0",
        ),
        "matrix/downstream/test_lightning.py",
    ),
    "deepspeed-0.17": Environment(
        (
            "deepspeed==0.17.6",
            "annotated-types==0.8.0",
            "einops==0.8.2",
            "hjson==3.1.0",
            "msgpack==1.2.4",
            "psutil==7.2.2",
            "py-cpuinfo==9.0.0",
            "pydantic==2.14.4",
            "pydantic-core==2.50.5",
            "typing-inspection==0.4.5",
        ),
        "matrix/downstream/test_deepspeed.py",
    ),
    "ignite-0.5": Environment(("pytorch-ignite==0.5.5",), "matrix/downstream/test_ignite.py"),
    "mmengine-0.10": Environment(
        (
            "mmengine==0.10.7",
            "addict==2.4.0",
            "opencv-python-headless==5.1.0.95",
            "platformdirs==4.16.0",
            "pyyaml==6.0.5",
            "termcolor==3.4.0",
            "yapf==0.43.0",
            *_RICH,
        ),
        "matrix/downstream/test_mmengine.py",
    ),
}
