"""Which of shim's modules stands under each of Apex's names. Every child loads this, so it imports nothing."""

#: Apex's module -> (ours, the compiled module with which an installed Apex can serve it itself).
MODULES = {
    "apex.amp": ("shim", None),
    "apex.parallel": ("shim.parallel", None),
    "apex.fp16_utils": ("shim.fp16_utils", None),
    "apex.optimizers": ("shim.optimizers", "amp_C"),
    "apex.multi_tensor_apply": ("shim.multi_tensor_apply", "amp_C"),
    "apex.normalization": ("shim.normalization", "fused_layer_norm_cuda"),
    "apex.contrib": ("shim.contrib", None),
    "apex.mlp": ("shim.mlp", None),
    "apex.reparameterization": ("shim.reparameterization", None),
    "amp_C": ("shim.amp_C", "amp_C"),
    "apex_C": ("shim.apex_C", "apex_C"),
    "fused_layer_norm_cuda": ("shim.fused_layer_norm_cuda", "fused_layer_norm_cuda"),
}

#: Any installed Apex that has one of these keeps serving it: it has more there than shim, and needs no amp for it.
LEFT_TO_APEX = ("apex.contrib", "apex.mlp")

#: The modules that `import shim` offers as attributes, as `import apex` did.
SUBPACKAGES = tuple(name.partition(".")[2] for name in MODULES if name.startswith("apex.") and name != "apex.amp")

#: Files of apex.amp that scripts import from. shim has their names at its top level.
AMP_FILES = ("apex.amp.amp", "apex.amp.handle")
