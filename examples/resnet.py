"""Fine-tune timm's pretrained resnet18. Run it again, and it goes on where it stopped.

    python examples/resnet.py                        # on handwritten digits
    core run --devices 2 --exact examples/resnet.py --images photos --size 224

The weights are Ross Wightman's resnet18.a1_in1k (Apache 2.0), which are downloaded once. The digits are those of
examples/digits.py.
"""

import argparse

import timm.optim
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, Dataset, Subset, random_split
from torchvision.datasets import ImageFolder
from tqdm import tqdm

import core


class Transformed(Dataset):
    def __init__(self, samples: Subset, transform) -> None:
        self.samples, self.transform = samples, transform

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image, label = self.samples[index]
        return self.transform(image.convert("RGB")), label


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune an image classifier.")
    parser.add_argument("--images", help="a folder with a folder of images for each class; by default, digits")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a name in timm, or local-dir:FOLDER")
    parser.add_argument("--checkpoint", default="classifier", help="the folder or URL to save to, and to resume from")
    parser.add_argument("--size", type=int, default=32, help="the side of an image, in pixels")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="images for each device")
    parser.add_argument("--workers", type=int, default=1, help="processes that load images, for each device")
    parser.add_argument("--lr", type=float, default=2e-3)
    return parser.parse_args()


def read(folder: str | None) -> tuple[Dataset | list, int]:
    """Pairs of an image and its label, and the number of classes."""
    if folder:
        return (images := ImageFolder(folder)), len(images.classes)
    digits = load_digits()
    return list(zip(map(Image.fromarray, (digits.images * 15).astype("uint8")), digits.target, strict=True)), 10


def main() -> None:
    args = parse()
    samples, classes = read(args.images)
    with core.Runtime(seed=0) as rt:
        with rt.rank_zero_first():
            model = timm.create_model(args.model, pretrained=True, num_classes=classes, drop_path_rate=0.05)
        config = timm.data.resolve_model_data_config(model) | {"input_size": (3, args.size, args.size)}
        augment = timm.data.create_transform(**config, is_training=True, scale=(0.8, 1), hflip=0)
        training, held_out = random_split(samples, [0.8, 0.2])
        model, optimizer, training, held_out = rt.prepare(
            model,
            timm.optim.create_optimizer_v2(model, "adamw", args.lr, weight_decay=0.05),
            DataLoader(Transformed(training, augment), args.batch_size, shuffle=True, num_workers=args.workers),
            DataLoader(Transformed(held_out, timm.data.create_transform(**config)), args.batch_size),
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(training))
        state = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": training, "epoch": 0}
        rt.load(args.checkpoint, state, missing_ok=True)

        while state["epoch"] < args.epochs:
            model.train()
            for x, y in tqdm(training, initial=training.position, disable=None if rt.is_global_zero else True):
                rt.backward(F.cross_entropy(model(x), y))
                if not rt.optimizer_step(optimizer).skipped:
                    schedule.step()
                optimizer.zero_grad()
                if rt.should_stop():
                    rt.save(args.checkpoint, state)
                    return
            state["epoch"] += 1
            rt.save(args.checkpoint, state, wait=False)

            model.eval()
            with torch.no_grad():
                right = torch.cat([rt.gather_samples(model(x).argmax(1) == y) for x, y in held_out]).cpu()
            rt.print(f"epoch {state['epoch']}: held-out accuracy {right.float().mean():.2%}")


if __name__ == "__main__":
    main()
