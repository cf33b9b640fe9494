"""transformers 4.57, the last with an Apex backend, through the alias."""

# ruff: noqa: E402
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shim
from matrix.downstream import toy

PLAIN_PATH = os.pathsep.join(sys.path)
shim.install()  # transformers looks for Apex as it is imported

from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainerCallback, TrainingArguments

from matrix.downstream import t5

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

STEPS = 40


class KeepScale(TrainerCallback):
    """Trainer's checkpoints have no loss scale. This carries the one at half time over to another run."""

    saved = None

    def on_save(self, args, state, control, **_):
        self.saved = self.saved or shim.state_dict()

    def on_train_begin(self, args, state, control, **_):
        if self.saved:
            shim.load_state_dict(self.saved)


def trainer(folder, device, level, optimizer, *callbacks):
    """Teaches a tiny BERT whether a sequence starts with a high token."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, max_position_embeddings=4, **sizes))
    data = [{"input_ids": tokens, "labels": int(tokens[0] > 4)} for tokens in torch.randint(1, 9, (64, 4))]
    arguments = TrainingArguments(
        str(folder),
        fp16=True,
        half_precision_backend="apex",
        fp16_opt_level=level,
        optim=optimizer,
        use_cpu=device == "cpu",
        learning_rate=0.01,
        max_steps=STEPS,
        save_steps=STEPS // 2,
        per_device_train_batch_size=16,
        dataloader_pin_memory=False,
        report_to=[],
        disable_tqdm=True,
    )
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data, callbacks=list(callbacks))


@pytest.mark.parametrize(
    ("level", "optimizer"), [("O1", "adamw_torch"), ("O2", "adamw_torch"), ("O2", "adamw_apex_fused")]
)
def test_trainer_fine_tunes_saves_and_resumes(tmp_path, device, level, optimizer):
    keep_scale = KeepScale()
    unbroken = trainer(tmp_path / "unbroken", device, level, optimizer, keep_scale)
    dtypes = set()
    layer = unbroken.model.bert.pooler.dense
    layer.register_forward_hook(lambda layer, _, output: dtypes.add((layer.weight.dtype, output.dtype)))
    unbroken.train()
    assert dtypes == {toy.DTYPES[level]}
    status = shim.status(unbroken.optimizer)
    assert status.steps_taken + status.steps_skipped == STEPS
    assert status.loss_scale == 65536 / 2**status.steps_skipped
    assert unbroken.evaluate()["eval_loss"] < 0.2  # from ln 2
    weights = toy.flat(unbroken.model.state_dict())

    saved = BertForSequenceClassification.from_pretrained(tmp_path / "unbroken" / f"checkpoint-{STEPS}")
    assert torch.equal(toy.flat(saved.state_dict()), weights)

    def resume(*callbacks):
        resumed = trainer(tmp_path / "resumed", device, level, optimizer, *callbacks)
        resumed.train(resume_from_checkpoint=str(tmp_path / "unbroken" / f"checkpoint-{STEPS // 2}"))
        status = shim.status(resumed.optimizer)
        assert status.steps_taken + status.steps_skipped == STEPS // 2
        return resumed

    assert resume().evaluate()["eval_loss"] < 0.2
    assert torch.equal(toy.flat(resume(keep_scale).model.state_dict()), weights)


def test_t5_gives_the_same_outputs_with_and_without_the_alias(tmp_path):
    t5.main(tmp_path / "with.pt")
    command = [sys.executable, Path(t5.__file__), tmp_path / "without.pt"]
    without_alias = {name: value for name, value in os.environ.items() if name != "SHIM_STARTUP"}
    subprocess.run(command, env={**without_alias, "PYTHONPATH": PLAIN_PATH}, check=True, timeout=600)
    (our_norm, ours), (their_norm, theirs) = (torch.load(tmp_path / name) for name in ("with.pt", "without.pt"))
    assert our_norm.startswith("shim.normalization")
    assert their_norm.startswith("transformers.")
    torch.testing.assert_close(ours, theirs)
