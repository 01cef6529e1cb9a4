import os

from ranks import PRELOADED

os.environ.setdefault("DS_ACCELERATOR", "cpu")
PRELOADED += ["deepspeed", "transformers.trainer"]
