"""Fine-tune distilgpt2 under DDP twice, exactly and at O2, and compare the losses.

    torchrun --nproc-per-node 2 examples/finetune_distilgpt2.py

The text is Python's own reference manual, which comes with the interpreter, or the file in --text.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import msamp


def read_batches(args: argparse.Namespace) -> Tensor:
    """Return this rank's tokens as [steps, batch size, length], the same on every call."""
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length {args.length}")
    windows = tokens.unfold(0, args.length, 1)
    generator = torch.Generator().manual_seed(dist.get_rank())
    return windows[torch.randint(len(windows), (args.steps, args.batch_size), generator=generator)]


def train(args: argparse.Namespace, batches: Tensor, fp8: bool) -> Tensor:
    """Return each step's loss, averaged over the ranks."""
    torch.manual_seed(dist.get_rank())  # Both runs get the same dropout.
    model = AutoModelForCausalLM.from_pretrained(args.model).to(batches.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    if fp8:
        model, optimizer = msamp.initialize(model, optimizer, opt_level="O2")
    model = DistributedDataParallel(model)

    losses = []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        msamp.nn.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    total = torch.stack(losses)
    dist.all_reduce(total)
    return total / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--lr", type=float, default=5e-5)
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    batches = read_batches(args).to(device)
    exact, low_bit = (train(args, batches, fp8) for fp8 in (False, True))

    if dist.get_rank() == 0:
        print("step   exact      O2")
        for step, losses in enumerate(zip(exact.tolist(), low_bit.tolist(), strict=True), 1):
            print(f"{step:4} {losses[0]:7.4f} {losses[1]:7.4f}")
        print(f"largest difference in loss: {(low_bit / exact - 1).abs().max():.2%}")
        sent = msamp.stats()["ddp"]
        print(f"gradients sent: {sent['bytes_sent']:,} bytes, against {sent['bytes_if_exact']:,}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
