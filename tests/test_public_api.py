"""The public names and signatures. Adding a name or a trailing optional argument passes; any other change fails.

To promise something new, add its line here.
"""

import importlib
import inspect
import pkgutil
import re
import sys
import textwrap

import pytest
import torch

import shim
from shim.__main__ import main
from shim.alias.names import MODULES

API = {
    "shim": """
        Status(loss_scale, steps_taken, steps_skipped, last_step_skipped)
        _amp_state
        _initialize
        capture(step, warmup=3, enabled=True)
        clip_grad_norm_(optimizer, max_norm, norm_type=2.0, error_if_nonfinite=False)
        diagnose(model)
        disable_casts()
        float_function(fn)
        fuse_stock_optimizers(enabled=True)
        grad(loss, inputs, optimizers=(), loss_id=0, **autograd_options)
        half_function(fn)
        init(enabled=True, loss_scale="dynamic", enable_caching=True, verbose=False, allow_banned=False)
        initialize(models, optimizers=None, enabled=True, opt_level="O1", cast_model_type=None,
            patch_torch_functions=None, keep_batchnorm_fp32=None, master_weights=None, loss_scale=None,
            cast_model_outputs=None, num_losses=1, verbosity=1, min_loss_scale=None, max_loss_scale=16777216.0)
        install()
        lists
        load_state_dict(state_dict)
        master_params(optimizer)
        masters_to_weights(optimizer)
        promote_function(fn)
        register_float_function(module, name)
        register_half_function(module, name)
        register_promote_function(module, name)
        scale_loss(loss, optimizers, loss_id=0, model=None, delay_unscale=False, delay_overflow_check=False)
        state_dict(destination=None)
        status(optimizer, loss_id=0)
        to_grad_scaler_state(state_dict, loss_id=0)
        weights_to_masters(optimizer)
        __version__
        _initialize.applier(value, fn)
        lists.functional_overrides.FP16_FUNCS
        lists.functional_overrides.FP32_FUNCS
    """,
    "shim.diagnosis": """
        Finding
        Diagnosis.findings
        Diagnosis.remove()
    """,
    "shim.kernels": """
        use(choice)
        describe()
    """,
    "shim.optimizers": """
        FusedAdagrad(params, lr=0.01, eps=1e-10, weight_decay=0.0, set_grad_none=True, adagrad_w_mode=False)
        FusedAdam(params, lr=0.001, bias_correction=True, betas=(0.9, 0.999), eps=1e-08, adam_w_mode=True,
            weight_decay=0.0, amsgrad=False, set_grad_none=True, capturable=False, master_weights=False)
        FusedLAMB(params, lr=0.001, bias_correction=True, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.01,
            amsgrad=False, adam_w_mode=True, grad_averaging=True, set_grad_none=True, max_grad_norm=1.0,
            use_nvlamb=False)
        FusedNovoGrad(params, lr=0.001, bias_correction=True, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.0,
            amsgrad=False, reg_inside_moment=False, grad_averaging=True, norm_type=2, init_zero=False,
            set_grad_none=True)
        FusedSGD(params, lr=None, momentum=0, dampening=0, weight_decay=0, nesterov=False, wd_after_momentum=False,
            materialize_master_grads=True, set_grad_none=False)
        FusedMixedPrecisionLamb(params, lr=0.001, step=0, bias_correction=True, betas=(0.9, 0.999), eps=1e-06,
            weight_decay=0.01, amsgrad=False, adam_w_mode=True, grad_averaging=True, max_grad_norm=1.0,
            use_nvlamb=False, reduced_precision_dtype=None)
        FP16_Optimizer(init_optimizer, static_loss_scale=1.0, dynamic_loss_scale=False, dynamic_loss_args=None,
            verbose=True)
    """,
    "shim.optimizers.transformers_adamw": """
        AdamW(params, lr=0.001, betas=(0.9, 0.999), eps=1e-06, weight_decay=0.0, correct_bias=True,
            no_deprecation_warning=False)
    """,
    "shim.contrib.optimizers": """
        FusedAdam(params, lr=0.001, bias_correction=True, betas=(0.9, 0.999), eps=1e-08, eps_inside_sqrt=False,
            weight_decay=0.0, max_grad_norm=0.0, amsgrad=False, use_mt=False, amp_scale_adjustment=1.0)
        FusedLAMB
        FP16_Optimizer
    """,
    "shim.contrib.clip_grad": """
        clip_grad_norm_(parameters, max_norm, norm_type=2.0, error_if_nonfinite=False)
    """,
    "shim.contrib.group_norm": """
        GroupNorm(num_groups, num_channels, eps=1e-05, affine=True, device=None, dtype=None, act=None)
    """,
    "shim.contrib.layer_norm": """
        FastLayerNorm(hidden_size, eps=1e-05, memory_efficient=False)
        layer_norm.FastLayerNormFN.forward(ctx, x, gamma, beta, epsilon, memory_efficient=False)
    """,
    "shim.contrib.xentropy": """
        SoftmaxCrossEntropyLoss.apply(logits, labels, smoothing=0.0, padding_idx=0, half_to_float=False)
    """,
    "shim.mlp": """
        MLP(mlp_sizes, bias=True, activation="relu")
        MlpFunction.apply
        mlp_function(bias, activation, input, *parameters)
    """,
    "shim.reparameterization": """
        apply_weight_norm(module, name="", dim=0, hook_child=True)
        remove_weight_norm(module, name="", remove_all=False)
    """,
    "shim.fused_layer_norm_cuda": """
        forward_affine
        backward_affine
        rms_forward_affine
        rms_backward_affine
    """,
    "shim.parallel": """
        LARC
        DistributedDataParallel(module, message_size=10000000, delay_allreduce=False, shared_param=None,
            allreduce_trigger_params=None, retain_allreduce_buffers=False, allreduce_always_fp32=False,
            num_allreduce_streams=1, allreduce_communicators=None, gradient_average=True,
            gradient_predivide_factor=1.0, gradient_average_split_factor=None, prof=False)
        ReduceOp
        Reducer(module_or_grads_list)
        SyncBatchNorm(num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True,
            process_group=None, channel_last=False, fuse_relu=False)
        convert_syncbn_model(module, process_group=None, channel_last=False)
        create_syncbn_process_group(group_size)
        distributed
        optimized_sync_batchnorm
        sync_batchnorm
        DistributedDataParallel.enable_allreduce()
        DistributedDataParallel.disable_allreduce()
        Reducer.reduce()
        LARC.LARC(optimizer, trust_coefficient=0.02, clip=True, eps=1e-08)
        distributed.flat_dist_call(tensors, call, extra_args=None)
        distributed.DistributedDataParallel(module, message_size=10000000, delay_allreduce=False, shared_param=None,
            allreduce_trigger_params=None, retain_allreduce_buffers=False, allreduce_always_fp32=False,
            num_allreduce_streams=1, allreduce_communicators=None, gradient_average=True,
            gradient_predivide_factor=1.0, gradient_average_split_factor=None, prof=False)
        optimized_sync_batchnorm.SyncBatchNorm(num_features, eps=1e-05, momentum=0.1, affine=True,
            track_running_stats=True, process_group=None, channel_last=False, fuse_relu=False)
        sync_batchnorm.SyncBatchNorm(num_features, eps=1e-05, momentum=0.1, affine=True, track_running_stats=True,
            process_group=None, channel_last=False, fuse_relu=False)
    """,
    "shim.normalization": """
        FusedLayerNorm(normalized_shape, eps=1e-05, elementwise_affine=True, memory_efficient=False)
        FusedRMSNorm(normalized_shape, eps=1e-05, elementwise_affine=True, memory_efficient=False)
        MixedFusedLayerNorm(normalized_shape, eps=1e-05, elementwise_affine=True, memory_efficient=False)
        MixedFusedRMSNorm(normalized_shape, eps=1e-05, elementwise_affine=True, memory_efficient=False)
    """,
    "shim.normalization.fused_layer_norm": """
        fused_layer_norm(input, normalized_shape, eps=1e-06, memory_efficient=False)
        fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-06, memory_efficient=False)
        fused_rms_norm(input, normalized_shape, eps=1e-06, memory_efficient=False)
        fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-06, memory_efficient=False)
        mixed_dtype_fused_layer_norm_affine(input, weight, bias, normalized_shape, eps=1e-06, memory_efficient=False)
        mixed_dtype_fused_rms_norm_affine(input, weight, normalized_shape, eps=1e-06, memory_efficient=False)
        FusedLayerNormAffineFunction.apply(input, weight, bias, normalized_shape, eps=1e-06, memory_efficient=False)
        FusedLayerNorm(normalized_shape, eps=1e-05, elementwise_affine=True, memory_efficient=False)
        FusedRMSNorm(normalized_shape, eps=1e-05, elementwise_affine=True, memory_efficient=False)
    """,
    "shim.fp16_utils": """
        BN_convert_float(module)
        FP16Model(network)
        FP16_Optimizer(init_optimizer, static_loss_scale=1.0, dynamic_loss_scale=False, dynamic_loss_args=None,
            verbose=True)
        clip_grad_norm(parameters, max_norm, norm_type=2.0, error_if_nonfinite=False, foreach=None)
        convert_module(module, dtype)
        convert_network(network, dtype)
        master_params_to_model_params(model_params, master_params, flat_master=False)
        model_grads_to_master_grads(model_params, master_params, flat_master=False)
        network_to_half(network)
        prep_param_lists(model, flat_master=False)
        to_python_float(t)
        tofp16
        FP16_Optimizer.backward(loss, update_master_grads=True, retain_graph=False)
        FP16_Optimizer.clip_master_grads(max_norm, norm_type=2)
        FP16_Optimizer.step(closure=None)
        FP16_Optimizer.zero_grad(set_grads_to_None=False, set_to_none=False)
        FP16_Optimizer.state_dict()
        FP16_Optimizer.load_state_dict(state_dict)
        FP16_Optimizer.loss_scale
    """,
    "shim.multi_tensor_apply": """
        MultiTensorApply(chunk_size)
        multi_tensor_applier(op, noop_flag_buffer, tensor_lists, *args)
        multi_tensor_applier.available
    """,
    "shim.amp_C": """
        multi_tensor_scale(chunk_size, flag, tensor_lists, scale)
        multi_tensor_axpby(chunk_size, flag, tensor_lists, a, b, arg_to_check)
        multi_tensor_l2norm(chunk_size, flag, tensor_lists, per_tensor=False)
        multi_tensor_unscale_l2norm(chunk_size, flag, tensor_lists, inv_scale, per_tensor=False)
        multi_tensor_adam(chunk_size, flag, tensor_lists, lr, beta1, beta2, epsilon, step, mode, bias_correction,
            weight_decay)
        multi_tensor_adam_capturable
        multi_tensor_adam_capturable_master
        update_scale_hysteresis
        multi_tensor_lamb
        multi_tensor_lamb_stage1_cuda
        multi_tensor_lamb_stage2_cuda
    """,
    "shim.apex_C": """
        flatten(tensors)
        unflatten(flat, tensors)
    """,
    "shim.catalyst": """
        initialize_apex(model, optimizer=None, **params)
    """,
}
ENTRIES = {
    f"{module}:{entry.partition('(')[0]}": entry.partition("(")[2].removesuffix(")") if "(" in entry else None
    for module, text in API.items()
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(text).strip())
}


def accepts_every_call_of(function, pinned):
    old = list(inspect.signature(eval(f"(lambda {pinned}: None)", {"torch": torch})).parameters.values())
    new = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"]
    if old and old[-1].kind is old[-1].VAR_KEYWORD:
        if not new or new[-1].kind is not old.pop().kind:
            return False
        new.pop()
    optional = (p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in new[len(old) :])
    return new[: len(old)] == old and all(optional)


@pytest.mark.parametrize("name", ENTRIES)
def test_a_public_name_is_as_it_was(name):
    value = pkgutil.resolve_name(name)
    assert ENTRIES[name] is None or accepts_every_call_of(value, ENTRIES[name]), inspect.signature(value)


@pytest.mark.parametrize("ours", [ours for ours, _ in MODULES.values()])
def test_every_module_that_stands_in_for_apex_has_promised_names(ours):
    assert any(f"{module}.".startswith(f"{ours}.") for module in API)
    assert importlib.import_module(ours).__doc__


@pytest.mark.parametrize(
    ("function", "accepted"),
    [
        (lambda a, b=1: None, True),
        (lambda a, b=1, c=2, **rest: None, True),
        (lambda a: None, False),
        (lambda a, b: None, False),
        (lambda a, b=2: None, False),
        (lambda a, c=1: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_which_changes_pass(function, accepted):
    assert accepts_every_call_of(function, "a, b=1") is accepted


def test_initialize_shows_its_defaults_as_catalyst_reads_them():
    spec = inspect.getfullargspec(shim.initialize)
    assert (spec.varargs, spec.varkw, spec.kwonlyargs, len(spec.defaults)) == (None, None, [], len(spec.args) - 1)


def test_the_catalyst_engines_are_exported():
    assert {"AmpEngine", "DistributedAmpEngine"} <= set(shim.catalyst.__all__)


@pytest.mark.parametrize(
    ("command", "words"), [([], ["info", "run"]), (["run"], ["--opt-level LEVEL", "--diagnose", "-m"])]
)
def test_the_command_line(command, words, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["shim", *command, "--help"])
    monkeypatch.setenv("PYTHON_COLORS", "0")
    with pytest.raises(SystemExit, match="0"):
        main()
    text = capsys.readouterr().out
    assert [word for word in words if not re.search(rf"^ +{word}\s", text, re.MULTILINE)] == []
