"""The error of Muon's update, for each way to store its momentum.

python benchmarks/muon_codes.py

The small GPT trains with torch's Muon, and each code follows its gradients. The floor is what any
change does, since torch orthogonalises in bfloat16.
"""

import torch
from torch.optim._muon import _zeropower_via_newtonschulz

from msamp import Recipe, quantize
from msamp._bench import gpt
from msamp.optim import _momentum


def ours(values, old, step):
    own = _momentum.momentum_of(_momentum.loaded({_momentum.NAME: old}, values, None))
    own.write(_momentum.NAME, values, step)
    return own.read()


CODES = {
    "floor": lambda values, *_: values * (1 + 1e-3 * torch.randn_like(values)),
    "E4M3": lambda values, *_: quantize(values, Recipe(rounding="stochastic")).float(),
    "rotated int8": lambda values, *_: quantize(values, Recipe("int8", 64, "stochastic")).float(),
    "LBMuon's": ours,
}


def main() -> None:
    torch.manual_seed(0)
    corpus, model = gpt.Corpus(gpt.read_text(None, 64), 64, "cpu"), gpt.GPT(128, 2, 64)
    matrices = [p for p in model.blocks.parameters() if p.dim() == 2]
    optimizer, order = torch.optim.Muon(matrices, 0.02), torch.Generator().manual_seed(0)
    codes = {"exact": lambda values, *_: values, **CODES}
    momenta = {name: [torch.zeros_like(p) for p in matrices] for name in codes}
    for step in range(1, 61):
        model.zero_grad()
        model(corpus.batch(8, order)).backward()
        optimizer.step()
        new = {
            n: [m.lerp(p.grad, 0.05) for m, p in zip(own, matrices, strict=True)]
            for n, own in momenta.items()
        }
        momenta = {
            name: [codes[name](*both, step) for both in zip(own, momenta[name], strict=True)]
            for name, own in new.items()
        }

    def update(name):
        steps = (p.grad.lerp(m, 0.95) for m, p in zip(new[name], matrices, strict=True))
        whole = (_zeropower_via_newtonschulz(s, (3.4445, -4.775, 2.0315), 5, 1e-7) for s in steps)
        return torch.cat([each.float().flatten() for each in whole])

    for name in CODES:
        print(f"{name}: {(update(name) - update('exact')).norm() / update('exact').norm():.1%}")


if __name__ == "__main__":
    main()
