"""Text towers. Each turns prompts into one vector apiece; their libraries are slow to import, so that waits."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from deo_ray.models.cafe.weights import persist_buffers

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Tower(nn.Module):
    width: int
    longest_prompt: int  # in tokens

    def tokenise(self, prompt: str) -> list[int]:
        """Token ids, with the marks for start and end, never cut short."""
        raise NotImplementedError

    def _padded(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """(N, longest): padding to the tower's whole context would change nothing but the time."""
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        return ids.to(next(self.parameters()).device)


@cache
def _clip_tokeniser() -> Any:
    from open_clip.tokenizer import SimpleTokenizer

    return SimpleTokenizer()


class DinoTxtTower(Tower):
    """DINOv3.txt's causal transformer, with only the half of its projection that is aligned with patches."""

    longest_prompt = 77

    def __init__(self, depth: int, width: int) -> None:
        from open_clip.transformer import TextTransformer

        super().__init__()
        self.width = width
        self.model = TextTransformer(self.longest_prompt, width=1280, heads=20, layers=depth, output_dim=width)
        for block in self.model.transformer.resblocks:
            block.attn.in_proj_bias = None
        persist_buffers(self)

    def tokenise(self, prompt: str) -> list[int]:
        tokeniser = _clip_tokeniser()
        return [tokeniser.sot_token_id, *tokeniser.encode(prompt), tokeniser.eot_token_id]

    def forward(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        return self.model(self._padded(prompts))


class MiniLmTower(Tower):
    """all-MiniLM-L6-v2 with mean pooling. Its tokeniser is a buffer, so the weights alone restore it."""

    width = 384
    longest_prompt = 256
    tokeniser_json: Tensor

    def __init__(self, depth: int) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        config = BertConfig(
            hidden_size=self.width, num_hidden_layers=depth, num_attention_heads=12, intermediate_size=4 * self.width
        )
        self.model = BertModel(config, add_pooling_layer=False)
        self.register_buffer("tokeniser_json", None)
        self.set_tokeniser(_byte_tokeniser().encode())
        persist_buffers(self)

    def set_tokeniser(self, json: bytes) -> None:
        """Take the contents of a tokenizer.json."""
        self.tokeniser_json = torch.frombuffer(bytearray(json), dtype=torch.uint8)
        self._tokeniser: Any = None

    def tokenise(self, prompt: str) -> list[int]:
        if self._tokeniser is None:
            from tokenizers import Tokenizer

            tokeniser = Tokenizer.from_buffer(self.tokeniser_json.cpu().numpy().tobytes())
            tokeniser.no_padding()
            tokeniser.no_truncation()
            self._tokeniser = tokeniser
        encoding, ids = self._tokeniser.encode(prompt), []
        for token, id_, (start, stop) in zip(encoding.tokens, encoding.ids, encoding.offsets, strict=True):
            if token == "[UNK]":  # spelt out in hexadecimal, or all names in a script that it lacks would be one class
                ids += self._tokeniser.encode(prompt[start:stop].encode().hex(" ", -3), add_special_tokens=False).ids
            else:
                ids.append(id_)
        return ids

    def forward(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        mask = self._padded([[1] * len(prompt) for prompt in prompts])
        tokens = self.model(input_ids=self._padded(prompts), attention_mask=mask).last_hidden_state
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if (stored := state_dict.get(f"{prefix}tokeniser_json")) is not None:
            self.tokeniser_json = self.tokeniser_json.new_empty(stored.shape)
            self._tokeniser = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _byte_tokeniser() -> str:
    """One token a byte, so that a tower with random weights runs without a download."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokeniser = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokeniser.pre_tokenizer = pre_tokenizers.ByteLevel()
    return tokeniser.to_str()
