"""Fine-tune a pretrained language model on a text file. Run it again, and it goes on where it stopped.

    python examples/finetune.py book.txt
    core run --mesh replicate=2,shard=2 examples/finetune.py book.txt
    core run --devices 2 examples/finetune.py book.txt --lora 8 --lr 1e-3
    core export finetuned weights.safetensors

Each line is a sample. The default model is Hugging Face's DistilGPT2 (Apache 2.0), which is downloaded once. A
tensor axis in the mesh needs a model that brings its own plan, as most recent ones do. With --lora, a checkpoint holds
the adapter alone.
"""

import argparse
import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, random_split
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import core

PADDING = -100


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    parser.add_argument("text", type=Path, help="a UTF-8 file with a sample on each line")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--checkpoint", default="finetuned", help="the folder or URL to save to, and to resume from")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=4, help="lines for each device")
    parser.add_argument("--accumulate", type=int, default=2, help="batches for each step")
    parser.add_argument("--max-tokens", type=int, default=128, help="longer lines are cut")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train an adapter of this rank, and freeze the rest")
    parser.add_argument("--output", help="a folder for the trained model or adapter, which from_pretrained opens")
    parser.add_argument("--save-every", type=int, default=50, help="steps between two checkpoints")
    parser.add_argument("--max-steps", type=int, default=math.inf, help="stop early, after this step")
    args = parser.parse_args()
    try:
        args.lines = [line.strip() for line in args.text.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        parser.error(f"{args.text} cannot be read as UTF-8 text: {error}")
    if len(args.lines) < 10:
        parser.error(f"{args.text} has {len(args.lines)} lines of text. Give at least 10: a tenth is held out.")
    return args


def collate(samples: list[list[int]]) -> torch.Tensor:
    return pad_sequence([torch.tensor(sample) for sample in samples], batch_first=True, padding_value=PADDING)


def token_losses(model: torch.nn.Module, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each line's summed loss, and the number of tokens in that sum."""
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    logits = model(input_ids=inputs.clamp(min=0), attention_mask=inputs != PADDING, use_cache=False).logits
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="none")
    return losses.view_as(targets).sum(1), (targets != PADDING).sum(1)


@torch.no_grad()
def perplexity(rt: core.Runtime, model: torch.nn.Module, loader: DataLoader) -> float:
    model.eval()
    losses, counts = zip(*(rt.gather_samples(token_losses(model, tokens)) for tokens in loader), strict=True)
    model.train()
    return math.exp(torch.cat(losses).sum() / torch.cat(counts).sum())


def main() -> None:
    args = parse()
    with core.Runtime(seed=0) as rt:
        with rt.rank_zero_first():
            tokenizer = AutoTokenizer.from_pretrained(args.model)
            model = AutoModelForCausalLM.from_pretrained(args.model).train()
        if args.lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=args.lora))
        lines = tokenizer(args.lines, truncation=True, max_length=args.max_tokens).input_ids
        training, held_out = random_split([[*line, tokenizer.eos_token_id] for line in lines], [0.9, 0.1])
        model, optimizer, training, held_out = rt.prepare(
            model,
            torch.optim.AdamW(model.parameters(), args.lr),
            DataLoader(training, args.batch_size, shuffle=True, collate_fn=collate),
            DataLoader(held_out, args.batch_size, collate_fn=collate),
        )
        steps = args.epochs * math.ceil(len(training) / args.accumulate)
        schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

        state = {
            "model": model,
            "optimizer": optimizer,
            "schedule": schedule,
            "loader": training,
            "epoch": 0,
            "step": 0,
        }
        rt.load(args.checkpoint, state, missing_ok=True)
        rt.print(f"step {state['step']}: held-out perplexity {perplexity(rt, model, held_out):.4f}")

        def step() -> None:
            rt.clip_grad_norm(model, 1.0)
            if not rt.optimizer_step(optimizer).skipped:
                schedule.step()
            optimizer.zero_grad()
            state["step"] += 1

        while state["epoch"] < args.epochs:
            waiting = 0  # batches since the last step
            for tokens in training:
                waiting = (waiting + 1) % args.accumulate
                with rt.no_sync(model, enabled=waiting > 0):
                    losses, counts = token_losses(model, tokens)
                    rt.backward(losses.sum() / counts.sum(), count=counts.sum())
                if not waiting:
                    step()
                    stop = rt.should_stop() or state["step"] >= args.max_steps
                    if stop or state["step"] % args.save_every == 0:
                        rt.save(args.checkpoint, state, wait=stop, skip_frozen=True)  # in the background
                    if stop:
                        rt.print(f"step {state['step']}: stopped and saved")
                        return
            if waiting:
                step()
            state["epoch"] += 1
            rt.save(args.checkpoint, state, wait=False, skip_frozen=True)
            rt.print(f"step {state['step']}: held-out perplexity {perplexity(rt, model, held_out):.4f}")

        if args.output:
            with rt.unsharded(model):
                if rt.is_global_zero:
                    model.save_pretrained(args.output)
                    tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
