"""A loss of your own: DPO, with its derivative by hand, so that it needs no PyTorch.

python examples/custom_loss.py runs/fleet.access/admin.json
"""

import argparse
import math

import nibble

BETA = 0.1
PAIRS = [
    ("What is 2 + 2?", "4.", "Well, that is a fine question, and I would say that it is 4."),
    ("Is ice cold?", "Yes.", "Many people have wondered about that, and indeed it is."),
    ("Name a fruit.", "Pear.", "There are so many to choose from, but one of them is the pear."),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("access_file")
parser.add_argument("--name", default="custom-loss")
parser.add_argument("--steps", type=int, default=10)
options = parser.parse_args()

client = nibble.connect(options.access_file).create_lora_training_client(options.name, rank=8)
tokenizer = client.get_tokenizer()

data = []  # each chosen answer, and then its rejected one
for question, *answers in PAIRS:
    for answer in answers:
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        data += tokenizer.encode_row({"messages": chat})
masks = [datum.weights or [] for datum in data]


def answer_logprobs(logprobs: list[list[float]]) -> list[float]:
    return [
        sum(w * p for w, p in zip(mask, row, strict=True))
        for mask, row in zip(masks, logprobs, strict=True)
    ]


# A new adapter changes nothing, so this is the base model.
reference = answer_logprobs(client.forward(data).result().logprobs)


def dpo(_: list[nibble.Datum], logprobs: list[list[float]]) -> tuple[float, list[list[float]]]:
    """The sum of -log sigmoid(margin), and its derivative by each log-probability."""
    ratios = [now - then for now, then in zip(answer_logprobs(logprobs), reference, strict=True)]
    loss, derivatives = 0.0, []
    for chosen in range(0, len(data), 2):
        margin = BETA * (ratios[chosen] - ratios[chosen + 1])
        loss += math.log1p(math.exp(-margin))
        slope = BETA / (1 + math.exp(margin))
        derivatives.append([-slope * w for w in masks[chosen]])
        derivatives.append([slope * w for w in masks[chosen + 1]])
    return loss, derivatives


for _ in range(options.steps):
    computed = client.forward_backward_custom(data, with_derivatives=dpo)
    step = client.optim_step(nibble.AdamParams(learning_rate=1e-4)).result().step
    print(f"step {step}  loss {computed.result().loss / len(PAIRS):.4f}")

client.finish()
