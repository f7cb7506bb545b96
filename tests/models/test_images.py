"""Tiny vision models, with an image in the prompt."""

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from tests.support.checkpoints import HIDDEN, VOCAB
from tests.support.compare import TOLERANCE, assert_steps_match
from tests.support.grounding import expected_score, probe_config
from tests.support.offline import offline
from tests.support.reference import Reference

pytestmark = pytest.mark.slow

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (56, 84, 3), np.uint8))


def generate(engine, prompt, options, **params):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=5, extra_args=options, **params)
    request = {"prompt": prompt, "multi_modal_data": {"image": IMAGE}}
    (result,) = engine.llm.generate(request, params, use_tqdm=False)
    (output,) = result.outputs
    served = [{t: max(x.logprob, -9999) for t, x in top.items()} for top in output.logprobs]
    return result.prompt_token_ids, output, served


def test_eaacd_and_grounding_match_the_reference(checkpoint, tmp_path):
    """LLaVA around a tiny Qwen3-MoE. To the reference, the image's embeddings are new tokens."""
    reference = Reference(checkpoint("qwen3"))
    text, tokenizer = (
        reference.model.model,
        hf.AutoTokenizer.from_pretrained(checkpoint("qwen3")),
    )
    tokenizer.image_token, tokenizer.image_token_id = "<pad>", tokenizer.pad_token_id
    vision = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 1}
    vision = hf.CLIPVisionConfig(**vision, num_hidden_layers=2, image_size=28, patch_size=14)
    torch.manual_seed(0)
    whole = hf.LlavaForConditionalGeneration(
        hf.LlavaConfig(
            text_config=text.config.to_dict(),
            vision_config=vision,
            image_token_index=tokenizer.pad_token_id,
            tie_word_embeddings=False,
        )
    )
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    for weight in whole.model.multi_modal_projector.parameters():
        weight.data.normal_(std=0.15)
    whole.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")  # vLLM knows the published names
    published = {
        k.replace("vision_tower.", "vision_tower.vision_model."): x for k, x in tensors.items()
    }
    save_file(published, tmp_path / "model.safetensors")
    images = hf.CLIPImageProcessor(size={"shortest_edge": 28}, crop_size=28)
    processor = hf.LlavaProcessor(
        images, tokenizer, 14, "default", image_token="<pad>", num_additional_image_tokens=1
    )
    processor.save_pretrained(tmp_path)
    pixels = images(IMAGE, return_tensors="pt")["pixel_values"]
    (features,) = whole.model.get_image_features(pixels).pooler_output
    table = torch.cat([text.model.embed_tokens.weight, features.detach()])
    text.model.embed_tokens = torch.nn.Embedding.from_pretrained(table)

    config = probe_config(tmp_path, tmp_path)
    options = {"eaacd_beta": 1.2, "grounding": "report", "passage": "red door"}
    prompt, letters = "A red door. <pad> Is it?", tokenizer.encode("abc")
    others = [{"decoding": "end"}, {"decoding": "dola", "dola_layers": "high"}]
    with offline(tmp_path, "eaacd,dola,end", decoding_config=config) as engine:
        tokens, output, served = generate(engine, prompt, options, allowed_token_ids=letters)
        by_others = [generate(engine, prompt, each) for each in others]
        with pytest.raises(Exception, match="cannot score a prompt with images"):
            generate(engine, prompt, options, prompt_logprobs=1)
    places = iter(range(VOCAB, len(table)))
    tokens = [next(places) if token == tokenizer.pad_token_id else token for token in tokens]
    steps = reference.steps([*tokens, *output.token_ids[:-1]], options, len(tokens) - 1)
    assert_steps_match(served, steps)
    assert max(tokens) == VOCAB + 3 and any(step.trace["masked_positions"] for step in steps)
    score = expected_score(reference, [*tokens, *output.token_ids], len(tokens), len(tokens) + 3)
    assert output.sentences[0]["unsupported"] == pytest.approx(score, rel=1e-3)
    for each, (_, output, served) in zip(others, by_others, strict=True):
        steps = reference.steps([*tokens, *output.token_ids[:-1]], each, len(tokens) - 1)
        assert_steps_match(served, steps)


def test_a_shadow_takes_the_positions_that_follow_an_image(checkpoint, tmp_path):
    """Qwen2-VL lays an image out on three axes, so the text after it has lower positions."""
    tokenizer = hf.AutoTokenizer.from_pretrained(checkpoint("dense"))
    marks = [f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad")]
    tokenizer.add_tokens(marks, special_tokens=True)
    start, end, image, video = tokenizer.convert_tokens_to_ids(marks)
    text = {"vocab_size": VOCAB + 4, "hidden_size": HIDDEN, "intermediate_size": 32}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    text |= {"initializer_range": 0.25, "bos_token_id": 256, "eos_token_id": 257}
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 100,
        "mrope_section": [4, 6, 6],
    }
    torch.manual_seed(0)
    config = hf.Qwen2VLConfig(
        text_config=text,
        vision_config={"depth": 1, "embed_dim": 64, "hidden_size": HIDDEN, "num_heads": 1},
        **{"image_token_id": image, "video_token_id": video},
        **{"vision_start_token_id": start, "vision_end_token_id": end},
        attn_implementation="eager",
    )
    model = hf.Qwen2VLForConditionalGeneration(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path)
    images = hf.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=56 * 84)
    processor = hf.Qwen2VLProcessor(images, tokenizer, hf.Qwen2VLVideoProcessor())
    processor.save_pretrained(tmp_path)

    prompt = f"A red door. {marks[0]}{marks[2]}{marks[1]} Is it?"
    with offline(tmp_path, "cad", limit_mm_per_prompt={"image": 1, "video": 0}) as engine:
        _, _, (served, *_) = generate(engine, prompt, {"passage": "red door", "cad_alpha": 1})
    inputs = processor(text=prompt, images=IMAGE, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    known = {k: v for k, v in inputs.items() if k != "pixel_values"}
    positions, _ = model.model.get_rope_index(**known)
    assert positions[0, 0, -1] < length - 1

    def logits(hidden):
        mask = torch.full((length, length), -torch.inf).triu(1)
        mask[-1, hidden] = -torch.inf
        given = dict(inputs) | {"attention_mask": mask[None, None], "position_ids": positions}
        return model(**given).logits[0, -1]

    expected = (2 * logits([]) - logits(range(2, 10))).log_softmax(-1)
    assert served == pytest.approx({t: float(expected[t]) for t in served}, abs=TOLERANCE)
