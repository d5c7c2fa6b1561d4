"""Per-sample gradient norms of two pretrained Hugging Face models, checked against a loop over the samples.

distilbert/distilgpt2 reads padded sentences, and microsoft/resnet-50 looks at crops of scikit-learn's two sample
photographs. With --quick, tiny models with random weights stand in for them, and nothing is downloaded.
"""

import argparse
import time

import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_sample_images

import backjac

SENTENCES = [  # the openings of novels by Austen, Melville, Dickens and Tolstoy
    "It is a truth universally acknowledged, that a single man in possession of a good fortune, must be in want of a "
    "wife.",
    "Call me Ishmael.",
    "It was the best of times, it was the worst of times.",
    "Happy families are all alike; every unhappy family is unhappy in its own way.",
]


def language(quick):
    if quick:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2))
        tokens = [list(sentence.encode()) for sentence in SENTENCES]
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        tokens = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")(SENTENCES).input_ids
    labels = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, tokens)), batch_first=True, padding_value=-100)
    batch = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}
    # Alone and unpadded, a sentence's loss is a mean over its own tokens, not over those of the batch.
    alone = [{"input_ids": torch.tensor([row]), "labels": torch.tensor([row])} for row in tokens]
    counts = (labels[:, 1:] >= 0).sum(1)
    return model, batch, alone, counts / counts.sum(), [sentence[:40] for sentence in SENTENCES]


def vision(quick):
    if quick:
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=1000)
        model = transformers.ResNetForImageClassification(config)
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = torch.stack([torch.tensor(image) for image in load_sample_images().images]).permute(0, 3, 1, 2) / 255
    crops = F.interpolate(torch.cat([photos[..., :427], photos[..., -427:]]), 32 if quick else 224, mode="area")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    palace, daisy = 698, 985  # ImageNet classes
    batch = {"pixel_values": ((crops - mean) / deviation).double(), "labels": torch.tensor([palace, daisy] * 2)}
    alone = [{key: value[n : n + 1] for key, value in batch.items()} for n in range(4)]
    return model, batch, alone, [1 / 4] * 4, ["temple, left", "flower, left", "temple, right", "flower, right"]


def compare(model, batch, alone, shares, names):
    parameters = list(backjac.extend(model.eval().double()).parameters())
    start = time.perf_counter()
    with backjac.extract(backjac.extensions.BatchL2Grad()):
        model(**batch).loss.backward()
    norms = sum(p.batch_l2 for p in parameters).sqrt()
    seconds, size = time.perf_counter() - start, sum(p.numel() for p in parameters)
    print(f"{type(model).__name__}, {size:,} parameters, {seconds:.1f} s")
    for name, norm, sample, share in zip(names, norms, alone, shares):
        expected = torch.nn.utils.get_total_norm(torch.autograd.grad(share * model(**sample).loss, parameters))
        print(f"  {name:<42} norm {norm:9.4f}   relative error against the loop {abs(norm / expected - 1):.0e}")
        torch.testing.assert_close(norm, expected, rtol=1e-5, atol=0)  # transformers computes its loss in float32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="use tiny random models")
    quick = parser.parse_args().quick
    torch.manual_seed(0)
    for task in (language, vision):
        compare(*task(quick))


if __name__ == "__main__":
    main()
