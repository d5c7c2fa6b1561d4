"""Which passages of a corpus most influence a sentence, for a pretrained language model, and through which tokens?

A passage's score estimates how much training on it would lower the model's loss on the sentence. As in Grosse et al.
(2023), "Studying Large Language Model Generalization with Influence Functions", the curvature is EKFAC over the MLPs.

The model is distilgpt2. The corpus is the Python Language Reference, which comes with Python as pydoc_data (copyright
Python Software Foundation, under the PSF License), or a text file of yours. --quick trains a tiny model instead.
"""

import argparse
import random
import re
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import backjac
from backjac.operators import Kronecker

SHOWN, COLUMNS = 6, 100  # passages in the picture, and characters in one of its lines


def sentences_in(text):
    """Those of plain prose and middling length, each once, in a fixed random order."""
    text = re.sub(r'[*"]', "", " ".join(text.split()))
    found = sorted(set(re.findall(r"(?<=[.!?] )[A-Z][a-z][\w ,;'’()-]{60,150}[.!?](?= )", text)))
    return random.Random(0).sample(found, len(found))


def pretrained():
    """The model, and a function from a text to its token ids, behind one that starts it, and the tokens' texts."""
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")

    def encode(text):
        ids = tokenizer.encode(text)
        return torch.tensor([tokenizer.bos_token_id, *ids]), [tokenizer.decode(index) for index in ids]

    return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False).eval(), encode


def tiny(corpus, sentence):
    """The same for a model of whole words, trained here on the corpus."""
    split = re.compile(r" ?\w+| ?\S").findall
    words = sorted({word.strip().lower() for text in (*corpus, sentence) for word in split(text)})
    vocabulary = {word: index for index, word in enumerate(words, 1)}

    def encode(text):
        return torch.tensor([0, *(vocabulary[word.strip().lower()] for word in split(text))]), split(text)

    sizes = {"vocab_size": len(words) + 1, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for x, y in 6 * batches(corpus, encode):
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model.eval(), encode


def batches(texts, encode, size=8):
    """Position t predicts token t of the text. Padding comes last, so a causal model needs no mask for it."""
    ids = [encode(text)[0] for text in texts]
    padded = (pad_sequence(ids[start : start + size], True, -100) for start in range(0, len(ids), size))
    return [(batch[:, :-1].clamp(min=0), batch[:, 1:]) for batch in padded]


def loss(output, labels):
    return F.cross_entropy(output.logits.flatten(0, 1), labels.flatten(), reduction="sum")


def draw(path, sentence, passages, by_token):
    """Each token stands on the colour of its term of the score: red helps the sentence, and blue hurts it."""
    figure, axis = plt.subplots(figsize=(9.6, 0.8 + 0.62 * len(passages)), layout="constrained")
    colours, scale, line = plt.get_cmap("RdBu_r"), by_token.abs().max(), 0.0
    font = {"family": "monospace", "size": 10, "va": "center", "parse_math": False}
    for tokens, terms in zip(passages, by_token):
        axis.text(-2, line, f"{terms.sum() / by_token[0].sum():.2f}", ha="right", color="gray", **font)
        column = 0
        for token, term in zip(tokens, terms):
            if column + len(token) > COLUMNS and token.startswith(" "):
                token, column, line = token[1:], 0, line + 1
            axis.barh(line, len(token), 0.9, column, color=colours(0.5 + 0.35 * float(term / scale)))
            axis.text(column, line, token, **font)
            column += len(token)
        line += 1.6
    axis.set(xlim=(-8, COLUMNS + 6), ylim=(line - 1, -1))
    axis.set_title(f"The passages that most help to predict\n“{sentence}”", parse_math=False)
    axis.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentence", default="If the file does not exist, the program raises an exception.")
    parser.add_argument("--corpus", type=Path, help="a text file")
    parser.add_argument("--passages", type=int, default=256, help="how many of the corpus's sentences to score")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="train a tiny model, and download nothing")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the picture goes")
    args = parser.parse_args()
    corpus = sentences_in(args.corpus.read_text("utf-8") if args.corpus else " ".join(topics.values()))[: args.passages]
    if not corpus:
        parser.error("The corpus has no sentence of 60 to 150 characters.")
    torch.manual_seed(0)
    model, encode = tiny(corpus, args.sentence) if args.quick else pretrained()
    model.to(args.device)

    train, query = batches(corpus, encode), batches([args.sentence], encode)
    mlps = [name for name, _ in model.named_parameters() if ".mlp." in name]
    curvature = Kronecker(model, loss, train[:8], mlps, ekfac=True, max_size=1024)  # a sample is enough for this
    damping = torch.stack([0.1 * block.mean() for block in curvature.unflatten(curvature.diagonal())])
    options = {"curvature": curvature, "damping": damping}
    (scores,) = backjac.influence(model, loss, train, query, progress=not args.quick, **options)

    # The split over tokens costs more, so only the best passages get it.
    best = [corpus[index] for index in scores.argsort(descending=True)[:SHOWN]]
    (by_token,) = backjac.influence(model, loss, batches(best, encode), query, per_token=True, **options).cpu()
    print(f"Of {len(corpus)} passages, these most help to predict: {args.sentence}")
    for text, terms in zip(best, by_token):
        print(f"{terms.sum():10.4g}  {text}  [most of all:{encode(text)[1][terms.argmax()]}]")
    draw(args.out / "influence.png", args.sentence, [encode(text)[1] for text in best], by_token)


if __name__ == "__main__":
    main()
