"""Which passages of a corpus most influence a sentence, for a pretrained language model, and through which tokens?

A passage's score estimates how much training on it would lower the model's loss on the sentence. The corpus is indexed
once, over all the parameters and with the defaults. Each sentence is then a search, and so it is in a later run: the
index stays in the folder --out. The best hits are scored again without projection, and split by token.

The model is distilgpt2. The corpus is the Python Language Reference, which comes with Python as pydoc_data (copyright
Python Software Foundation, under the PSF License), or a text file of yours. --quick trains a tiny model instead.
"""

import argparse
import random
import re
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import backjac

SENTENCES = "The keys of a dictionary must be hashable.", "If the file does not exist, the program raises an exception."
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
        return [tokenizer.bos_token_id, *ids], [tokenizer.decode(index) for index in ids]

    return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False).eval(), encode


def tiny(corpus, sentences):
    """The same for a model of whole words, trained here on the corpus."""
    split = re.compile(r" ?\w+| ?\S").findall
    words = sorted({word.strip().lower() for text in (*corpus, *sentences) for word in split(text)})
    vocabulary = {word: index for index, word in enumerate(words, 1)}

    def encode(text):
        return [0, *(vocabulary[word.strip().lower()] for word in split(text))], split(text)

    sizes = {"vocab_size": len(words) + 1, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    tokens = pad_sequence([torch.tensor(encode(text)[0]) for text in corpus], True, -100)
    for batch in 6 * tokens.split(8):
        optimizer.zero_grad()
        loss(model(batch.clamp(min=0)), batch).backward()
        optimizer.step()
    return model.eval(), encode


def loss(output, labels):
    """Position t predicts token t + 1."""
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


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


def attribute(path, args):
    text = args.corpus.read_text("utf-8") if args.corpus else " ".join(topics.values())
    if not (corpus := sentences_in(text)[: args.passages]):
        raise SystemExit("The corpus has no sentence of 60 to 150 characters.")
    torch.manual_seed(0)
    model, encode = tiny(corpus, args.sentence) if args.quick else pretrained()
    model.to(args.device)

    train = Dataset.from_dict({"input_ids": [encode(text)[0] for text in corpus]})
    index = backjac.GradientIndex.build(path, model, loss, train)  # or go on with it, or open it
    for sentence in args.sentence:
        query, start = {"input_ids": [encode(sentence)[0]]}, time.perf_counter()
        scores, positions = index.top(model, loss, query, k=SHOWN)
        print(f"\nOf {len(index)} passages, in {time.perf_counter() - start:.1f} s, these most help: {sentence}")
        for score, position in zip(scores[0], positions[0]):
            print(f"{score:10.4g}  {corpus[position]}")

    (by_token,) = index.rescore(model, loss, query, train, positions, per_token=True).cpu()
    order = by_token.sum(1).argsort(descending=True)
    passages = [encode(corpus[position])[1] for position in positions[0].cpu()[order]]
    draw(args.out / "influence.png", sentence, passages, by_token[order])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentence", nargs="+", default=SENTENCES, help="the last one gets a picture")
    parser.add_argument("--corpus", type=Path, help="a text file")
    parser.add_argument("--passages", type=int, default=256, help="how many of the corpus's sentences to index")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--quick", action="store_true", help="train a tiny model, and download nothing")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the index and the picture go")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:  # a tiny model has other weights in each run, and so its own index
        attribute(scratch if args.quick else args.out / "influence-index", args)


if __name__ == "__main__":
    main()
