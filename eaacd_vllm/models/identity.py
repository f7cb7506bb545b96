"""Names a checkpoint by samples of its weights, wherever they lie, and before they load."""

import fnmatch
import functools
import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from eaacd_vllm.errors import UserError

if TYPE_CHECKING:
    from vllm.config import ModelConfig

Opener = Callable[[str], BinaryIO]

# A repository may hold its weights in several forms, and a copy of it only the first.
_FORMS = ("model*.safetensors", "*.safetensors", "pytorch_model*.bin", "*.pt")
_TENSORS_OF_A_KIND = 8
_SAMPLE = 4096
_LARGEST_HEADER = 100_000_000  # the format's own limit
_DIRECTORY = 1 << 20


def weights_fingerprint(model_config: "ModelConfig") -> str:
    """Reads headers and small samples: from the Hub, if the weights are not downloaded yet."""
    model = model_config.model
    try:
        return _fingerprint(
            model, model_config.revision, model_config.hf_token, model_config.model_weights
        )
    except Exception as error:  # a damaged file, or whatever the Hub's client raises
        raise UserError(f"Cannot read the weights of {model} to identify it: {error}") from None


@functools.cache
def _fingerprint(model: str, revision: str | None, token: str | bool | None, stream: str) -> str:
    from huggingface_hub import HfFileSystem
    from vllm.transformers_utils.repo_utils import list_repo_files, try_get_local_file

    def open_file(name: str) -> BinaryIO:
        if isinstance(local := try_get_local_file(model, name, revision), Path):
            return local.open("rb")
        hub = HfFileSystem(token=token)
        return hub.open(f"{model}/{name}", "rb", revision=revision, block_size=_SAMPLE)

    config = try_get_local_file(model, "config.json", revision)
    files = _weight_files(os.listdir(config.parent) if isinstance(config, Path) else [])
    if not (os.path.isdir(model) or _is_complete(files)):
        files = _weight_files(list_repo_files(model, revision=revision, token=token))
    if not files:  # random weights, or streamed from the object store at `stream`
        with open_file("config.json") as source:
            parts = iter([source.read(), stream.encode()])
    elif files[0].endswith(".safetensors"):
        parts = _tensor_samples(files, open_file)
    else:
        parts = _checksums(files, open_file)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def _weight_files(names: list[str]) -> list[str]:
    names = sorted(name for name in names if "/" not in name)
    return next(filter(None, (fnmatch.filter(names, form) for form in _FORMS)), [])


def _is_complete(files: list[str]) -> bool:
    shards = re.search(r"-of-(\d+)", "".join(files))
    return len(files) == (int(shards[1]) if shards else 1)


def _tensor_samples(files: list[str], open_file: Opener) -> Iterator[bytes]:
    """From every kind of tensor, since a fine-tune may change only one, such as each q_proj."""
    kinds = defaultdict(list)
    for file in files:
        with open_file(file) as source:
            length = int.from_bytes(source.read(8), "little")
            if length > _LARGEST_HEADER:
                raise ValueError(f"{file} is not a safetensors file.")
            header = json.loads(source.read(length))
        for name in header.keys() - {"__metadata__"}:
            start, end = (8 + length + offset for offset in header[name]["data_offsets"])
            numbers = [int(number) for number in re.findall(r"\d+", name)]
            kinds[re.sub(r"\d+", "#", name)].append((numbers, name, file, start, end))

    for _, tensors in sorted(kinds.items()):
        tensors.sort()
        last, steps = len(tensors) - 1, _TENSORS_OF_A_KIND - 1
        for index in sorted({last * step // steps for step in range(steps + 1)}):
            _, name, file, start, end = tensors[index]
            size = min(_SAMPLE, end - start)
            with open_file(file) as source:
                source.seek((start + end - size) // 2)
                yield f"{name} {end - start}".encode() + source.read(size)


def _checksums(files: list[str], open_file: Opener) -> Iterator[bytes]:
    """PyTorch's files are zip archives, which end in a checksum of each tensor."""
    for file in files:
        with open_file(file) as source:
            source.seek(max(0, source.seek(0, os.SEEK_END) - _DIRECTORY))
            yield hashlib.sha256(source.read()).digest()
