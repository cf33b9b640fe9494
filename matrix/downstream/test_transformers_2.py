"""transformers 2.11's `Trainer`, with its own AdamW, through the alias and the legacy rules."""

# ruff: noqa: E402
import pytest
import torch

import shim
from matrix.downstream import toy

shim.install()  # transformers looks for Apex as it is imported

from transformers import BertConfig, BertForSequenceClassification, InputFeatures, Trainer, TrainingArguments


def train(folder, device, level, checkpoint=None):
    """Teaches a tiny BERT whether a sequence starts with a high token, in 60 steps. Returns the trainer."""
    torch.manual_seed(0)
    data = [InputFeatures(tokens, label=int(tokens[0] > 4)) for tokens in torch.randint(1, 9, (64, 4)).tolist()]
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if checkpoint is None:
        model = BertForSequenceClassification(BertConfig(vocab_size=9, max_position_embeddings=4, **sizes))
    else:
        model = BertForSequenceClassification.from_pretrained(checkpoint)
    arguments = TrainingArguments(
        str(folder),
        fp16=True,
        fp16_opt_level=level,
        no_cuda=device == "cpu",
        learning_rate=0.01,
        num_train_epochs=15,
        save_steps=56,
        per_device_train_batch_size=16,
        logging_dir=str(folder),
    )
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.optimizers = trainer.get_optimizers(num_training_steps=60)  # or it would keep them to itself
    trainer.train(checkpoint)
    return trainer


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_trainer_fine_tunes_saves_and_resumes(tmp_path, device, level):
    assert train(tmp_path, device, level).evaluate()["eval_loss"] < 0.2  # from ln 2

    resumed = train(tmp_path, device, level, str(tmp_path / "checkpoint-56"))
    dtypes = set()
    layer = resumed.model.bert.pooler.dense
    layer.register_forward_hook(lambda layer, _, output: dtypes.add((layer.weight.dtype, output.dtype)))
    assert resumed.evaluate()["eval_loss"] < 0.2
    assert dtypes == {toy.DTYPES[level]}
    status = shim.status(resumed.optimizers[0])
    assert status.steps_taken + status.steps_skipped == 4
