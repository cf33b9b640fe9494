"""Search for a cell on scikit-learn's digits in mixed precision, and print its genotype."""

import argparse

import torch
from darts.data import batches, halves
from darts.network import Network, Space
from darts.search import ARCHITECTURE, WEIGHTS, Search
from tqdm import tqdm

import shim as amp


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--opt-level", default="O2", choices=[f"O{n}" for n in range(6)], help="for amp.initialize")
    parser.add_argument("--unrolled", action="store_true", help="second-order search, with a new model for every batch")
    parser.add_argument("--registered", action="store_true", help="make the architecture weights module parameters")
    parser.add_argument("--no-capture", action="store_true", help="do not replay steps as CUDA graphs on a GPU")
    parser.add_argument("--epochs", type=int, default=5, help="passes over the data")
    parser.add_argument("--batch", type=int, default=64, help="images in a batch")
    parser.add_argument("--channels", type=int, default=8, help="of the first cell (PC-DARTS: 16)")
    parser.add_argument("--cells", type=int, default=3, help="cells in the network (PC-DARTS: 8)")
    parser.add_argument("--nodes", type=int, default=4, help="inner nodes of a cell")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="a torch device")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, not {args.epochs}")
    return args


def main() -> None:
    args = arguments()
    torch.manual_seed(0)
    train, validation = halves(8, args.device)
    with torch.device(args.device):
        model = Network(Space(args.channels, args.cells, args.nodes, registered=args.registered))
    search = Search(model, args.opt_level)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(search.sgd, args.epochs, eta_min=1e-3)

    # A step is thousands of tiny kernels. Replaying it as a graph removes the cost of launching them.
    graphs = train[0].is_cuda and not args.no_capture
    weight_step = amp.capture(search.weight_step, enabled=graphs)
    first_order_step = amp.capture(search.first_order_step, enabled=graphs)

    for epoch in range(args.epochs):
        pairs = list(zip(batches(train, args.batch, epoch), batches(validation, args.batch, epoch), strict=True))
        losses = torch.zeros(2, device=args.device)
        for ours, theirs in tqdm(pairs, desc=f"epoch {epoch + 1}", leave=False):
            losses[1] += search.second_order_step(ours, theirs) if args.unrolled else first_order_step(*theirs)
            losses[0] += weight_step(*ours)
        schedule.step()
        print("epoch {}: training loss {:.3f}, validation loss {:.3f}".format(epoch + 1, *losses / len(pairs)))

    with torch.no_grad():
        accuracy = (model.eval()(validation[0]).argmax(1) == validation[1]).float().mean()
    skipped = amp.status(search.sgd, WEIGHTS).steps_skipped, amp.status(search.adam, ARCHITECTURE).steps_skipped
    print(f"validation accuracy {accuracy:.1%}; skipped {skipped[0]} weight and {skipped[1]} architecture steps")
    for kind, nodes in model.genotype().items():
        print(f"{kind} cell (nodes 0 and 1 are its inputs)")
        for node, edges in enumerate(nodes, 2):
            print(f"  node {node} =", " + ".join(f"{operation}(node {source})" for operation, source in edges))


if __name__ == "__main__":
    main()
