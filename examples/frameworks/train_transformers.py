"""Fine-tunes the top of distilgpt2 with `Trainer`. After a kill it resumes from its own checkpoint."""

import tempfile

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import relit

MODEL = "distilbert/distilgpt2"


def train(batch_size=2, steps=4, folder=None):
    """`folder` is for checkpoints. Every worker must see the same one."""
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    arguments = TrainingArguments(
        folder or tempfile.gettempdir(),
        per_device_train_batch_size=batch_size,
        max_steps=steps,
        learning_rate=1e-3,
        save_strategy="steps" if folder else "no",
        save_steps=2,
        ddp_find_unused_parameters=False,
        report_to=[],
    )
    count = batch_size * steps * arguments.world_size
    texts = [
        f"Rank {number % 97} ran out of memory, and the gang went on training." for number in range(count)
    ]
    samples = [{"input_ids": tokens, "labels": tokens} for tokens in tokenizer(texts)["input_ids"]]

    trainer = Trainer(model, arguments, train_dataset=samples)
    result = trainer.train(resume_from_checkpoint=folder and get_last_checkpoint(folder))
    checksum = sum(weights.sum().item() for weights in model.transformer.h[-1].parameters())
    return {"ranks": arguments.world_size, "loss": result.training_loss, "checksum": checksum}


if __name__ == "__main__":
    compute = relit.Compute(cpus=1).distribute("pytorch", workers=2)
    recovery = relit.Recovery(restarts=3)
    with tempfile.TemporaryDirectory() as folder, relit.fn(train).to(compute, recovery=recovery) as remote:
        print(remote(folder=folder))
