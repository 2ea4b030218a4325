"""LoRA on distilgpt2 with Hugging Face's `Trainer`. Only the import of `Trainer` is Flockstep's.

pip install "flockstep[transformers]" peft
FLOCKSTEP_WORKERS=2 python examples/pytorch/trainer_lora.py --text corpus.txt --output_dir runs/lora

`peft.AutoPeftModelForCausalLM.from_pretrained("runs/lora")` then loads the adapter.
"""

from dataclasses import dataclass
from pathlib import Path

import peft
import transformers

from flockstep.transformers import Trainer


@dataclass
class Options:
    text: str
    model: str = "distilbert/distilgpt2"
    tokens: int = 128
    dropout: float = 0.1


def main() -> None:
    parser = transformers.HfArgumentParser((Options, transformers.TrainingArguments))
    options, args = parser.parse_args_into_dataclasses()
    transformers.set_seed(args.seed)

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = Path(options.text).read_text("utf-8-sig").split("\n\n")
    encoded = (tokenizer(text, truncation=True, max_length=options.tokens) for text in paragraphs)
    dropouts = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], options.dropout)
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, **dropouts)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=options.dropout, fan_in_fan_out=True)
    trainer = Trainer(
        model=peft.get_peft_model(base, lora),
        args=args,
        train_dataset=[sample for sample in encoded if len(sample["input_ids"]) > 1],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
