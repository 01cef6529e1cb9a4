from ranks import PRELOADED

PRELOADED += ["megatron.core.models.gpt", "megatron.core.optimizer"]
