"""A folder that the examples take in place of distilgpt2, so that their tests download nothing."""

import torch


def save_in(folder):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2LMHeadModel, GPT2Tokenizer

    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    tokenizer = GPT2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = GPT2Config(vocab_size=len(tokenizer), n_positions=64, n_embd=64, n_layer=1, n_head=2)
    shape.bos_token_id = shape.eos_token_id = tokenizer.eos_token_id
    GPT2LMHeadModel(shape).save_pretrained(folder)
    return folder
