"""Train a GAN on scikit-learn's digits with Catalyst 22.4: two models, two optimizers and a scaler for each loss.

docs/catalyst.md says how to install Catalyst. Then: python examples/catalyst_gan.py [--opt-level O2] [--ranks 2]
"""

import argparse
import warnings

import torch
from catalyst import dl
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader, TensorDataset

from shim.catalyst import AmpEngine, DistributedAmpEngine

NOISE, PIXELS, WIDTH = 16, 64, 96

warnings.filterwarnings("ignore", "No ``I(Backward|Optimizer)Callback")  # this runner takes its own steps


def perceptron(inputs: int, outputs: int, *last: nn.Module) -> nn.Module:
    hidden = [nn.Linear(inputs, WIDTH), nn.LeakyReLU(0.2), nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, outputs), *last)


class GanRunner(dl.Runner):
    def handle_batch(self, batch: list[torch.Tensor]) -> None:
        (real,) = batch
        fake = self.model["generator"](torch.randn(len(real), NOISE, device=real.device))
        of_real, of_fake = self.model["discriminator"](torch.cat([real, fake.detach()])).chunk(2)
        self.descend("discriminator", softplus(-of_real).mean() + softplus(of_fake).mean(), loss_id=0)
        self.descend("generator", softplus(-self.model["discriminator"](fake)).mean(), loss_id=1)

    def descend(self, key: str, loss: torch.Tensor, loss_id: int) -> None:
        optimizer = self.optimizer[key]
        optimizer.zero_grad()
        self.engine.backward(loss, optimizer, loss_id)
        self.engine.clip_grad_norm_(self.model[key].parameters(), max_norm=5.0)
        optimizer.step()
        self.loader_metrics[key] = self.loader_metrics.get(key, 0.0) + loss.item() / self.loader_batch_len

    def on_experiment_end(self, runner: dl.Runner) -> None:
        """Draw eight samples."""
        if self.engine.is_main_process:
            with torch.no_grad():
                generator = self.engine.unwrap_model(self.model["generator"])
                images = generator(torch.randn(8, NOISE, device=self.engine.device)).view(8, 8, 8)
            for row in images.transpose(0, 1).tolist():
                print("  ".join("".join(" .:+#"[round(4 * pixel)] for pixel in line) for line in row))
        super().on_experiment_end(runner)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--opt-level", default="O2")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--ranks", type=int, default=1, help="processes: one a GPU, or any number with --cpu")
    parser.add_argument("--port", type=int, default=2112, help="where the ranks meet")
    parser.add_argument("--cpu", action="store_true")
    args = parser.parse_args()

    options = {"num_losses": 2, "cpu": args.cpu or not torch.cuda.is_available()}
    if args.ranks == 1:
        engine = AmpEngine(args.opt_level, **options)
    else:
        ranks = {"world_size": args.ranks, "num_node_workers": args.ranks, "port": args.port}
        engine = DistributedAmpEngine(args.opt_level, **ranks, **options)

    torch.manual_seed(0)
    digits = TensorDataset(torch.tensor(load_digits().data / 16, dtype=torch.float32))
    models = {"generator": perceptron(NOISE, PIXELS, nn.Sigmoid()), "discriminator": perceptron(PIXELS, 1)}
    GanRunner().train(
        engine=engine,
        model=models,
        optimizer={key: torch.optim.Adam(model.parameters(), 1e-3, (0.5, 0.999)) for key, model in models.items()},
        loaders={"train": DataLoader(digits, batch_size=64, shuffle=True)},
        num_epochs=args.epochs,
    )


if __name__ == "__main__":
    main()
