"""torchvision, since 0.2."""

from __future__ import annotations

from ...torch_private.legacy import MOVED_MODULES
from ..forms import renamed
from ..rule import Around, Call, Module, Name, Rule

_FAMILIES = """alexnet densenet efficientnet googlenet inception mobilenet mobilenetv2 mobilenetv3 regnet
    resnet shufflenetv2 squeezenet vgg vision_transformer detection.faster_rcnn detection.keypoint_rcnn
    detection.mask_rcnn detection.retinanet segmentation.deeplabv3 segmentation.fcn"""
_MODELS, _TRANSFORMS = "torchvision.models", "torchvision.transforms"
_RENAMED = {"Scale": "Resize", "RandomSizedCrop": "RandomResizedCrop"}
_GEOMETRY = (
    "functional:affine",
    "functional:rotate",
    "transforms:RandomAffine.__init__",
    "transforms:RandomRotation.__init__",
)

RULES: list[Rule] = [
    *(
        Name(f"{_MODELS}.{name}:model_urls", "0.15", f".model_urls:{name.replace('.', '__')}")
        for name in _FAMILIES.split()
    ),
    Module(f"{_MODELS}.utils", "0.11", "torch.hub"),
    Module(f"{_MODELS}.segmentation.segmentation", "0.13", f"{_MODELS}.segmentation"),
    *(
        Name(f"{_MODELS}.{home}:ConvBNReLU", "0.15", ".torchvision:ConvBNActivation")
        for home in ("mobilenet", "mobilenetv2")
    ),
    Name(f"{_MODELS}.mobilenetv2:ConvBNActivation", "0.15", ".torchvision:ConvBNActivation"),
    Name(f"{_MODELS}.mobilenet:InvertedResidual", "0.9", f"{_MODELS}.mobilenetv2:InvertedResidual"),
    Name(f"{_MODELS}.mobilenetv3:SqueezeExcitation", "0.15", ".torchvision:SqueezeExcitation"),
    Name(f"{_MODELS}.vgg:cfg", "0.3", f"{_MODELS}.vgg:cfgs"),
    *(Module(name, since, place) for name, (since, place) in MOVED_MODULES.items()),
    *(
        Name(f"{home}:{old}", "0.13", f"{_TRANSFORMS}:{new}")
        for old, new in _RENAMED.items()
        for home in (_TRANSFORMS, f"{_TRANSFORMS}.transforms")
    ),
    Name(f"{_TRANSFORMS}.functional:scale", "0.13", f"{_TRANSFORMS}.functional:resize"),
    *(
        Call(
            f"{_TRANSFORMS}.{target}",
            "0.15",
            "`resample=` and `fillcolor=`",
            renamed(resample="interpolation", fillcolor="fill"),
        )
        for target in _GEOMETRY
    ),
    Call("torchvision.utils:make_grid", "0.17", "`range=`, also through `save_image`", renamed(range="value_range")),
    Call("torchvision.utils:save_image", "0.9", "a positional `nrow`, or `filename=`", ".torchvision:save", first=True),
    Around(f"{_TRANSFORMS}:ColorJitter.get_params", "0.9", "its result can be called", ".torchvision:jitter"),
    Name(f"{_MODELS}.mobilenet:_make_divisible", "0.9", f"{_MODELS}.mobilenetv2:_make_divisible"),
    *(
        Name(f"{_TRANSFORMS}.functional:_{name}", "0.13", f"{_TRANSFORMS}.functional:{name}")
        for name in ("get_image_size", "get_image_num_channels")
    ),
    Name(f"{_TRANSFORMS}.transforms:_get_image_size", "0.8", f"{_TRANSFORMS}.functional:get_image_size"),
    Name(f"{_TRANSFORMS}.transforms:_pil_interpolation_to_str", "0.13", ".torchvision:FILTER_NAMES"),
    Name("torchvision.datasets.utils:makedir_exist_ok", "0.6", ".torchvision:makedir_exist_ok"),
    Name("torchvision.datasets.utils:gen_bar_updater", "0.17", ".torchvision:gen_bar_updater"),
    *(
        Name(f"torchvision.ops.misc:{name}", "0.13", f"torch.nn:{name}")
        for name in ("BatchNorm2d", "Conv2d", "ConvTranspose2d")
    ),
    Call("torchvision.ops.misc:FrozenBatchNorm2d.__init__", "0.13", "`n=`", renamed(n="num_features")),
    # Copies of DETR read "0.20" as 0.2, and then import these two.
    Name("torchvision.ops:_new_empty_tensor", "0.10", ".torchvision:new_empty_tensor"),
    Name("torchvision.ops.misc:_output_size", "0.7", ".torchvision:output_size"),
]
