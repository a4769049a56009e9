"""A supervised loop: teaches the server's model the demo's way of talking.

python examples/supervised.py runs/fleet.access/admin.json
"""

import argparse
import json
import random
from pathlib import Path

import nibble

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("access_file")
parser.add_argument("--name", default="supervised")
parser.add_argument("--data", type=Path, default=Path(__file__).parent / "demo/train.jsonl")
parser.add_argument("--steps", type=int, default=20)
options = parser.parse_args()

service = nibble.connect(options.access_file)
client = service.create_lora_training_client(options.name, rank=16, seed=0)
tokenizer = client.get_tokenizer()

rows = [json.loads(line) for line in options.data.read_bytes().splitlines() if line.strip()]
data = [datum for row in rows for datum in tokenizer.encode_row(row)]

shuffler = random.Random(0)
for step in range(options.steps):
    batch = shuffler.sample(data, 4)
    rate = 1e-3 * (1 - step / options.steps)

    # Both calls are on their way before either is waited for.
    computed = client.forward_backward(batch, "cross_entropy")
    stepped = client.optim_step(nibble.AdamParams(learning_rate=rate))

    # The loss is a sum over the targets.
    target_count = sum(sum(datum.weights or ()) for datum in batch)
    loss = computed.result().loss / target_count
    print(f"step {stepped.result().step}  loss {loss:.4f}")

sampler = client.save_weights_and_get_sampling_client()
prompt = tokenizer.encode_prompt([{"role": "user", "content": "What is the moon?"}])
(answer,) = sampler.sample(prompt, max_tokens=40, temperature=0).result()
print(repr(tokenizer.decode(answer.tokens, skip_special_tokens=True)))

client.finish()  # writes the adapter into the job's folder on the server
