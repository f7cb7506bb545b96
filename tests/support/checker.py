"""A checker on a tiny constructed entailment model, whose verdicts a test can steer.

A sentence is flagged if and only if its own text holds the digit 7, and is contradicted if it holds
"777". Any other sentence passes, and cites the best match among the sources that share its words.
A sentence with "Hello!" makes no claim.
"""

from pathlib import Path

from eaacd_vllm.observers.grounding.checker import CheckerFile
from eaacd_vllm.observers.grounding.checker.file import Head, Linear

WIDTH = 8
TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "7", "777", "Hello!")
LABELS = ("entailment", "neutral", "contradiction")


def save_tokenizer(folder):
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({t: n for n, t in enumerate(TOKENS)}, "[UNK]"))
    words = pre_tokenizers.Split(Regex(r"777|7|[^7\s]{1,8}"), "removed", invert=True)
    tokenizer.pre_tokenizer = words
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)


def save_model(folder):
    """Its one layer does nothing, so a token's last state is its embedding. Only "7" and "777" have
    anything in the first dimension, and only "777" in the second. It finds everything entailed."""
    import torch
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 1}
    config = BertConfig(
        vocab_size=len(TOKENS), num_hidden_layers=1, id2label=dict(enumerate(LABELS)), **sizes
    )
    model = BertForSequenceClassification(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_(name.endswith("LayerNorm.weight"))
    embeddings = model.bert.embeddings.word_embeddings.weight
    embeddings[:] = torch.tensor([0, 0, 1, -1, 1, -1, 0, 0])
    embeddings[TOKENS.index("7")] = torch.tensor([1, 0, -1, 1, -1, 0, 0, 0])
    embeddings[TOKENS.index("777")] = torch.tensor([1, 1, -1, -1, 0, 0, 0, 0])
    embeddings[TOKENS.index("Hello!")] = torch.tensor([0, 0, 1, -1, 0, 0, 1, -1])
    model.classifier.bias[0] = 8
    model.save_pretrained(folder)
    return model.num_parameters()


def checker_file(folder, flags=True) -> str:
    """Writes the model and its file into `folder`. A sentence scores 0.018, or 1 with a 7.
    Unless it `flags`, every sentence scores 0."""
    model = Path(folder) / "entailment"
    save_tokenizer(model)

    def line(intercept, dimension=None, weight=1e4):
        weights = [weight * (place == dimension) for place in range(2 * WIDTH + 2)]
        return Linear(intercept=intercept, weights=weights)

    unsupported = line(-4, 0) if flags else line(-99)
    head = Head(unsupported=unsupported, contradicted=line(-4, 1), makes_claim=line(4, 6, -1e4))
    file = CheckerFile(
        version=1, model=str(model), parameters=save_model(model), threshold=0.5, head=head
    )
    path = Path(folder) / "checker.json"
    path.write_text(file.model_dump_json())
    return str(path)
