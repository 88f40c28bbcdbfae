"""Prior correction in transformers.Trainer: python examples/with_trainer.py [MODEL]"""

import sys

from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments

from cdplugin import PriorCorrectedTrainer, get_dataset

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert-base-uncased"
tokenizer = AutoTokenizer.from_pretrained(name)
reviews = get_dataset("review_tone", n_train=256)
train = reviews.get_subset("train")
rows = [{**tokenizer(text), "labels": int(y)} for text, y, _ in (train[i] for i in range(len(train)))]
sentiment = train.metadata_array[:, reviews.metadata_fields.index("sentiment")]

trainer = PriorCorrectedTrainer(
    AutoModelForSequenceClassification.from_pretrained(name, num_labels=2),
    TrainingArguments(
        "logs/trainer", num_train_epochs=1, gradient_accumulation_steps=2, save_strategy="no", report_to=[]
    ),
    processing_class=tokenizer,
    train_dataset=rows,
    z=sentiment,  # the only addition
)
print(f"Training loss {trainer.train().training_loss:.3f}")
