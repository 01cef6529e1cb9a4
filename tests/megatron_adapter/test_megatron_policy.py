"""Under Megatron: which parameters stay exact, and gradients that are reduced repeatedly."""

import torch
from checks import assert_same_bits, error, normal
from megatron_runs import SHARDED, Run, layout

import msamp
from msamp.distributed.policy import Decision

EXCLUDED = "decoder.layers.1.mlp.linear_fc1.weight"


def _gathered():
    with layout():
        settings = {"ddp": SHARDED, "dtype": torch.bfloat16, "tied": False}
        stock, fp8 = Run(**settings), Run({"exclude_traffic": "1.mlp.*_fc1"}, **settings)
        fp8.backward()
        stock.model.buffers[0].grad_data.copy_(fp8.model.buffers[0].grad_data)
        fp8.optimizer.step(), stock.optimizer.step()
        decisions = msamp.decisions(fp8.gpt)
        assert decisions["output_layer.weight"] == Decision("output head", None)
        assert decisions["embedding.word_embeddings.weight"] == Decision("embedding", None)
        assert decisions[EXCLUDED] == Decision("excluded", "excluded")
        rounded = {
            name
            for name, weight in fp8.gpt.named_parameters()
            if error(weight, stock.gpt.get_parameter(name))
        }
        assert rounded == {name for name, each in decisions.items() if each.weight is None}
        assert len(rounded) == 7
        fp8.handle.disable()
        assert msamp.decisions(fp8.gpt) == {}


def test_an_untied_head_and_what_is_excluded_are_gathered_exactly(ranks):
    ranks(2).run(_gathered)


def _gradients():
    with layout():
        stock, fp8 = Run(), Run({"exclude_traffic": EXCLUDED})
        for _ in range(6):
            stock.backward(), fp8.backward()
        got, expected = (run.gpt.get_parameter(EXCLUDED).main_grad for run in (fp8, stock))
        assert_same_bits(got, expected)
        assert msamp.decisions(fp8.gpt)[EXCLUDED] == Decision("replicated", "excluded")
        gradients = fp8.model.buffers[0].grad_data
        for count in range(2, 7):
            before = gradients.copy_(normal(len(gradients)) * (gradients != 0)).clone()
            fp8.model.finish_grad_sync()
            assert (error(gradients, before) < 1e-6) == (count > 4)


def test_an_excluded_gradient_is_exact_and_so_are_repeated_reductions(ranks):
    ranks(2).run(_gradients)
