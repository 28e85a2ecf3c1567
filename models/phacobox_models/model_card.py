"""The model card of a fine-tuned model. It holds only counts, so it can leave the hospital."""

from phacobox.constants import CLASS_INDEX, DISCLAIMER
from phacobox_models.comparison import ModelComparison
from phacobox_models.dataset import TrainingExample

CARD_FILE = "MODEL_CARD.md"


def build_model_card(
    name: str,
    base_name: str,
    examples: list[TrainingExample],
    steps: int,
    comparison: ModelComparison,
) -> str:
    counts = {
        class_name: sum((example.labels == label).any() for example in examples)
        for class_name, label in CLASS_INDEX.items()
    }
    present = ", ".join(f"{class_name} ({count})" for class_name, count in counts.items() if count)
    absent = ", ".join(class_name for class_name, count in counts.items() if not count)
    return (
        f"# Model {name}\n\nAn int8 YOLACT, fine-tuned from {base_name} for {steps} steps.\n\n"
        "## Data\n\nThe simulator, and this hospital's frames:\n\n"
        f"- Surgeries: {len({example.surgery for example in examples})}\n"
        f"- Frames: {len(examples)}, of which labelled automatically: "
        f"{sum(example.weight < 1 for example in examples)}\n"
        f"- Frames per class: {present}\n"
        f"- Classes without real examples, which may have become worse: {absent or 'none'}\n\n"
        f"## Results\n\n{comparison}\n\n"
        "## Terms\n\nThe base model's terms apply: those of the shipped model allow research and "
        f"evaluation only. {DISCLAIMER}\n"
    )
