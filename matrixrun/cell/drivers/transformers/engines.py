"""Gets answers from a model of transformers, with the meanings that vLLM gives the same parameters."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matrixrun.cell import channel
from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import Batch, Row

SAMPLING = (
    *("temperature", "top_p", "top_k", "seed", "repetition_penalty", "max_tokens", "min_tokens"),
    *("ignore_eos", "stop_token_ids", "allowed_token_ids", "logprobs"),
)
_ROWS_AT_ONCE = 64


class _Engine:
    """`tokenizer` is a processor for a model that sees images, and None where rows are token ids."""

    def __init__(self, model: Any, tokenizer: Any, engine: Mapping[str, Any]) -> None:
        self._model, self._tokenizer, self._engine = model, tokenizer, engine
        self._pulse = channel.Heartbeat()

    def answer(self, batch: Batch) -> list[Answer]:
        size = self._engine.get("max_num_seqs") or _ROWS_AT_ONCE
        # Images are cut into differing numbers of tiles, which only their processor could pad.
        size = 1 if hasattr(self._tokenizer, "image_processor") else size
        parts = (replace(batch, rows=batch.rows[i : i + size]) for i in range(0, len(batch.rows), size))
        return [answer for part in parts for answer in self._answers(part)]

    def _answers(self, batch: Batch) -> Iterator[Answer]:
        raise NotImplementedError

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        import torch

        if batch.task == "chat" and hasattr(self._tokenizer, "image_processor"):
            return self._with_images(batch.rows[0])
        prompts = [self._tokens(row, batch.task) for row in batch.rows]
        # On a GPU this would be an assertion in a kernel, which names nothing.
        if (last := max(map(max, prompts))) >= (known := self._model.get_input_embeddings().num_embeddings):
            raise ValueError(f"a prompt has the token id {last}, and the model's vocabulary has {known}")
        longest = max(map(len, prompts))
        columns = {"input_ids": prompts, "attention_mask": [[1] * len(prompt) for prompt in prompts]}
        return {
            name: torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=self._model.device)
            for name, rows in columns.items()
        }

    def _tokens(self, row: Row, task: str) -> list[int]:
        if row.tokens:
            return list(row.tokens)
        if task != "chat":
            return list(getattr(self._tokenizer, "tokenizer", self._tokenizer)(row.prompt)["input_ids"])
        chat = self._tokenizer.apply_chat_template(row.conversation(), add_generation_prompt=True)
        return list(chat["input_ids"])

    def _with_images(self, row: Row) -> dict[str, Any]:
        from transformers.image_utils import load_image

        messages, images = [], []
        for message in row.conversation():
            content = message["content"]
            parts: list[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
            images += [load_image(part["image_url"]["url"]) for part in parts if "image_url" in part]
            messages.append(
                {**message, "content": [{"type": "image"} if "image_url" in p else p for p in parts]}
            )
        text = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        first = self._tokenizer.tokenizer.bos_token
        inputs = self._tokenizer(
            text=text,
            images=images or None,
            add_special_tokens=not (first and text.startswith(first)),
            return_tensors="pt",
            **self._engine.get("mm_processor_kwargs") or {},
        )
        return dict(inputs.to(self._model.device, self._model.dtype))


class Generator(_Engine):
    def __init__(self, model: Any, tokenizer: Any, engine: Mapping[str, Any]) -> None:
        from transformers import GenerationConfig

        super().__init__(model, tokenizer, engine)
        stated = model.generation_config.eos_token_id
        own = getattr(getattr(tokenizer, "tokenizer", tokenizer), "eos_token_id", None)
        self._ends = {*(stated if isinstance(stated, list) else [stated]), own} - {None}
        # The model's own sampling defaults apply under no other driver.
        model.generation_config = GenerationConfig()

    def _answers(self, batch: Batch) -> Iterator[Answer]:
        import torch

        sampling, inputs = batch.sampling, self._inputs(batch)
        ends = {*(() if sampling.get("ignore_eos") else self._ends), *(sampling.get("stop_token_ids") or ())}
        if sampling.get("seed") is not None:
            torch.manual_seed(sampling["seed"])
        tops: list[Any] = []

        def after_step(module: Any, arguments: Any, output: Any) -> None:
            self._pulse.beat()
            if sampling.get("logprobs"):
                tops.append(output.logits[:, -1].float().log_softmax(-1).topk(sampling["logprobs"]))

        with self._model.register_forward_hook(after_step):
            sequences = self._model.generate(**inputs, **_arguments(sampling, sorted(ends)))
        steps = [(top.indices.tolist(), top.values.tolist()) for top in tops]
        generated = sequences[:, inputs["input_ids"].shape[1] :].tolist()
        lengths = inputs["attention_mask"].sum(-1).tolist()
        for index, (row, tokens) in enumerate(zip(batch.rows, generated, strict=True)):
            end = next((at + 1 for at, token in enumerate(tokens) if token in ends), None)
            tokens = tokens[:end]
            likeliest = [
                [[token, p] for token, p in zip(ids[index], values[index], strict=True) if math.isfinite(p)]
                for ids, values in steps[: len(tokens)]
            ]
            yield Answer(
                row=row.number,
                text=self._text(tokens[:-1] if end else tokens),
                finish_reason="stop" if end else "length",
                prompt_tokens=lengths[index],
                token_ids=tokens,
                top_logprobs=likeliest or None,
            )

    def _text(self, tokens: Sequence[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def _arguments(sampling: Mapping[str, Any], ends: list[int]) -> dict[str, Any]:
    arguments = {
        "max_new_tokens": sampling["max_tokens"],
        "min_new_tokens": sampling.get("min_tokens"),
        "repetition_penalty": sampling.get("repetition_penalty"),
        "eos_token_id": ends or None,
        "pad_token_id": ends[0] if ends else 0,
        "do_sample": bool(sampling["temperature"]),
    }
    if arguments["do_sample"]:
        arguments["temperature"], arguments["top_p"] = float(sampling["temperature"]), sampling.get("top_p")
        arguments["top_k"] = max(sampling.get("top_k") or 0, 0)
    if allowed := sampling.get("allowed_token_ids"):
        arguments["prefix_allowed_tokens_fn"] = lambda row, so_far: allowed
    return {name: value for name, value in arguments.items() if value is not None}


class Pooler(_Engine):
    def _answers(self, batch: Batch) -> Iterator[Answer]:
        # One row at a time, so that no model's way with padding can touch the reference.
        for row in batch.rows:
            inputs = self._inputs(replace(batch, rows=(row,)))
            output = self._model(**inputs)
            answer = Answer(row=row.number, prompt_tokens=inputs["input_ids"].shape[1])
            self._pulse.beat()
            if batch.task == "embed":
                vector = self._pooled(output.last_hidden_state[0].float())
                yield replace(answer, embedding=(vector / vector.norm()).tolist())
            else:
                yield replace(answer, probabilities=self._activated(output.logits[0].float()).tolist())

    def _activated(self, scores: Any) -> Any:
        """As the model's config says, in the words of transformers or of Sentence Transformers."""
        shape = self._model.config.to_dict()
        named = (shape.get("sentence_transformers") or {}).get("activation_fn")
        named = named or shape.get("sbert_ce_default_activation_function") or ""
        stated = shape.get("problem_type") or named.rpartition(".")[2]
        if stated in ("regression", "Identity"):
            return scores
        each_alone = len(scores) == 1 or stated in ("multi_label_classification", "Sigmoid")
        return scores.sigmoid() if each_alone else scores.softmax(-1)

    def _pooled(self, states: Any) -> Any:
        """As Sentence Transformers' file says. Without one: an encoder's first token, a decoder's last."""
        file = Path(self._model.name_or_path, "1_Pooling", "config.json")
        stated = json.loads(file.read_bytes()) if file.is_file() else {}
        if stated.get("pooling_mode_mean_tokens") or stated.get("pooling_mode") == "mean":
            return states.mean(0)
        return states[-1 if any(getattr(part, "is_causal", False) for part in self._model.modules()) else 0]
