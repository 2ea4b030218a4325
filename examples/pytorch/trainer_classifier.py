"""A text classifier for Hugging Face's `Trainer`. Only the import of `Trainer` is Flockstep's.

pip install "flockstep[transformers]" datasets
FLOCKSTEP_WORKERS=2 python examples/pytorch/trainer_classifier.py --data reviews.csv \\
    --output_dir runs/classifier --eval_strategy epoch

The file has the columns `text` and `label`, and the labels count from 0.
"""

from dataclasses import dataclass
from typing import Any

import datasets
import transformers

from flockstep.transformers import Trainer


@dataclass
class Options:
    data: str
    model: str = "sentence-transformers/all-MiniLM-L6-v2"
    dropout: float = 0.1


def compute_metrics(evaluation: Any) -> dict[str, float]:
    guesses, labels = evaluation.predictions.argmax(-1), evaluation.label_ids
    scores = []
    for label in set(labels):
        guessed, right = guesses == label, labels == label
        scores.append(2 * (guessed & right).sum() / (guessed.sum() + right.sum()))
    return {"accuracy": (guesses == labels).mean(), "f1": sum(scores) / len(scores)}


def main() -> None:
    parser = transformers.HfArgumentParser((Options, transformers.TrainingArguments))
    options, args = parser.parse_args_into_dataclasses()
    transformers.set_seed(args.seed)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = datasets.Dataset.from_csv(options.data)
    rows = rows.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True)
    split = rows.train_test_split(0.2, seed=args.seed)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model,
        num_labels=max(rows["label"]) + 1,
        hidden_dropout_prob=options.dropout,
        attention_probs_dropout_prob=options.dropout,
    )
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=split["train"],
        eval_dataset=split["test"],
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())


if __name__ == "__main__":
    main()
