"""Fine-tune distilgpt2 with LoRA and differential privacy, under Hugging Face's Trainer.

The texts are the paragraphs of Python's help() topics, and ε bounds what the adapter reveals of any one of them. With
--quick, a tiny model with random weights reads their bytes, and nothing is downloaded.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import transformers as hf
from peft import LoraConfig, get_peft_model

from backjac.integrations.transformers import make_private

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="take a few steps with a tiny model")
parser.add_argument("--out", default=tempfile.gettempdir(), help="Trainer's folder")
options = parser.parse_args()

if options.quick:
    tokenizer = hf.ByT5Tokenizer()
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2))
else:
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_alpha=16, fan_in_fan_out=True))

paragraphs = dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
texts = [tokenizer(each, truncation=True, max_length=32) for each in paragraphs if len(each) > 60]
train, held_out = [text for n, text in enumerate(texts) if n % 20], texts[::20]

steps = {"max_steps": 3 if options.quick else 30, "logging_steps": 10, "learning_rate": 5e-3}
batches = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4}  # 32 texts in a step, on average
arguments = hf.TrainingArguments(options.out, save_strategy="no", **steps, **batches)
trainer = hf.Trainer(model, arguments, hf.DataCollatorForLanguageModeling(tokenizer, mlm=False), train, held_out)
private = make_private(trainer, max_norm=1.0, epsilon=8.0, delta=1e-5)

before = trainer.evaluate()["eval_loss"]
trainer.train()
print(f"held-out loss {before:.3f} → {trainer.evaluate()['eval_loss']:.3f} at ε = {private.epsilon():.2f}, δ = 1e-05")
