"""The configs of published models, for engines that run on random or fake weights."""

import json
from pathlib import Path

SHAPES = Path(__file__).parents[1] / "data/shapes"


def with_number_tokenizer(shape: Path, folder: Path, layers: int = 0) -> str:
    """A copy of the config, with a tokenizer that writes each token as its number. It has
    `layers` layers, if that is not 0."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    config = json.loads((shape / "config.json").read_text())
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(config["vocab_size"])}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    # A benchmark's prompts may be longer than the context that the model was trained on.
    config["max_position_embeddings"] = max(config["max_position_embeddings"], 8192)
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
