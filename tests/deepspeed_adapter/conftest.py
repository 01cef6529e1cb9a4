import os

from devices import DEVICE
from ranks import PRELOADED

os.environ.setdefault("DS_ACCELERATOR", DEVICE.type)
PRELOADED += ["deepspeed", "transformers.trainer"]
