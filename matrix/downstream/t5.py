"""Saves a small T5's norm class, outputs and gradients to the file named. Run it with and without the alias."""

import sys

import torch
from transformers import T5Config, T5ForConditionalGeneration


def main(path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).eval()
    for name, parameter in model.named_parameters():
        if "layer_norm" in name:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    tokens = torch.randint(2, 32, (3, 7))
    output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    results = {
        "logits": output.logits.detach(),
        "generated": model.generate(tokens, max_new_tokens=5),
        **{name: parameter.grad for name, parameter in model.named_parameters()},
    }
    torch.save((type(model.encoder.final_layer_norm).__module__, results), path)


if __name__ == "__main__":
    main(sys.argv[1])
