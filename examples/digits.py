"""Train a small convolutional network to read handwritten digits.

    python examples/digits.py
    core run --devices 2 examples/digits.py

The data is the "Optical Recognition of Handwritten Digits" set by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, 1998, CC BY 4.0), as bundled with scikit-learn.
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from tqdm import trange

import core


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--batch-size", type=int, default=32, help="samples for each device")
    args = parser.parse_args()

    with core.Runtime(seed=0) as rt:
        images, labels = load_digits(return_X_y=True)
        digits = TensorDataset(torch.tensor(images / 16).float().view(-1, 1, 8, 8), torch.tensor(labels))
        training, held_out = random_split(digits, [0.8, 0.2])

        model = network()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        model, optimizer, training, held_out = rt.prepare(
            model,
            optimizer,
            DataLoader(training, args.batch_size, shuffle=True),
            DataLoader(held_out, args.batch_size),
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(training))

        # With None, tqdm draws its bar on a terminal only.
        for _ in trange(args.epochs, desc="epochs", disable=None if rt.is_global_zero else True):
            for x, y in training:
                rt.backward(F.cross_entropy(model(x), y))
                if not rt.optimizer_step(optimizer).skipped:
                    schedule.step()
                optimizer.zero_grad()

        model.eval()
        with torch.no_grad():
            right = torch.cat([rt.gather_samples(model(x).argmax(1) == y) for x, y in held_out]).cpu()
        rt.print(f"held-out accuracy: {right.float().mean():.2%} ({right.sum()} of {len(right)})")


if __name__ == "__main__":
    main()
