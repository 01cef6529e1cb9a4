"""Fine-tune distilgpt2 with Hugging Face's Trainer. Only deepspeed_config.json names msamp.

    torchrun --nproc-per-node 2 examples/deepspeed_trainer.py

The text is Python's own reference manual, which comes with the interpreter, or the file in --text.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import deepspeed
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", default=str(Path(__file__).with_name("deepspeed_config.json")))
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=32)
    parser.add_argument("--output", help="a folder for the fine-tuned model")
    args = parser.parse_args()

    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, fewer than --length {args.length}")
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]

    # Only for a CPU, where DeepSpeed would first spend minutes compiling this operator.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            deepspeed=args.config,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            max_steps=args.steps,
            per_device_train_batch_size=args.batch_size,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        model = AutoModelForCausalLM.from_pretrained(args.model)
        trainer = Trainer(model, settings, train_dataset=rows)
        trainer.train()
        if args.output:
            trainer.save_model(args.output)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
