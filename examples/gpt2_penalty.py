"""GPT-2 with a sparsity penalty on each layer's activations. It is faulty in one layer.

python -m gradpdb examples/gpt2_penalty.py            # layer 2 takes the root of zero
python -m gradpdb examples/gpt2_penalty.py --healthy

At the prompt, try `p layer`.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def penalty(hidden_states, epsilons):
    total = 0.0
    for layer, (hidden, epsilon) in enumerate(zip(hidden_states, epsilons, strict=True)):
        energy = hidden.clamp(min=0) * hidden
        total = total + (energy + epsilon).sqrt().mean()
    return total


def train(epsilons, steps=10):
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=4,
        n_embd=64,
        n_head=4,
        n_positions=32,
        vocab_size=200,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(steps):
        tokens = torch.randint(200, (2, 32))
        output = model(tokens, output_hidden_states=True)
        logits, following = output.logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()
        loss = torch.nn.functional.cross_entropy(logits, following)
        loss = loss + 0.01 * penalty(output.hidden_states[1:], epsilons)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield model, loss.item()


if __name__ == "__main__":
    epsilons = [1e-6, 1e-6, 1e-6 if "--healthy" in sys.argv else 0.0, 1e-6]
    for step, (_, loss) in enumerate(train(epsilons)):
        print(step, loss)
