"""Engines on transformers models, which give sampling parameters the same meaning as vLLM does."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from matrixrun.cell import channel
from matrixrun.cell.drivers.transformers import tool_calls
from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.rows import Batch, Row

SAMPLING_PARAMETERS = (
    *("temperature", "top_p", "top_k", "seed", "repetition_penalty", "max_tokens", "min_tokens"),
    *("ignore_eos", "stop_token_ids", "allowed_token_ids", "logprobs", "prompt_logprobs"),
    *("n", "stop", "tools", "tool_choice"),
)
_DEFAULT_BATCH_SIZE = 64


class _Engine:
    """Splits a batch, and turns its rows into tensors.

    The tokenizer is a processor for a vision model, and None if the rows are token ids.
    """

    def __init__(self, model: Any, tokenizer: Any, engine_arguments: Mapping[str, Any]) -> None:
        self._model, self._tokenizer, self._engine_arguments = model, tokenizer, engine_arguments
        self._heartbeat = channel.Heartbeat()

    def answer(self, batch: Batch) -> list[Answer]:
        size = self._engine_arguments.get("max_num_seqs") or _DEFAULT_BATCH_SIZE
        # Images are cut into differing numbers of tiles, which only their processor could pad.
        size = 1 if hasattr(self._tokenizer, "image_processor") else size
        parts = (replace(batch, rows=batch.rows[i : i + size]) for i in range(0, len(batch.rows), size))
        return [answer for part in parts for answer in self._answer_batch(part)]

    def _answer_batch(self, batch: Batch) -> Iterator[Answer]:
        raise NotImplementedError

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        """Return the model's inputs, padded on the left."""
        import torch

        if batch.task == "chat" and hasattr(self._tokenizer, "image_processor"):
            return self._image_inputs(batch.rows[0], batch.sampling.get("tools"))
        prompts = [self._tokenize(row, batch) for row in batch.rows]
        # On a GPU this would be an assertion in a kernel, which names nothing.
        max_token, vocabulary = max(map(max, prompts)), self._model.get_input_embeddings().num_embeddings
        if max_token >= vocabulary:
            raise ValueError(
                f"a prompt has the token id {max_token}, and the model's vocabulary has {vocabulary}"
            )
        longest = max(map(len, prompts))
        columns = {"input_ids": prompts, "attention_mask": [[1] * len(prompt) for prompt in prompts]}
        return {
            name: torch.tensor([[0] * (longest - len(row)) + row for row in rows], device=self._model.device)
            for name, rows in columns.items()
        }

    def _tokenize(self, row: Row, batch: Batch) -> list[int]:
        if row.tokens:
            return list(row.tokens)
        if batch.task != "chat":
            return list(getattr(self._tokenizer, "tokenizer", self._tokenizer)(row.prompt)["input_ids"])
        chat = self._tokenizer.apply_chat_template(
            row.conversation(), tools=batch.sampling.get("tools"), add_generation_prompt=True
        )
        return list(chat["input_ids"])

    def _image_inputs(self, row: Row, tools: Any) -> dict[str, Any]:
        from transformers.image_utils import load_image

        messages, images = [], []
        for message in row.conversation():
            content = message["content"]
            parts: list[Any] = [{"type": "text", "text": content}] if isinstance(content, str) else content
            images += [load_image(part["image_url"]["url"]) for part in parts if "image_url" in part]
            parts = [{"type": "image"} if "image_url" in part else part for part in parts]
            messages.append({**message, "content": parts})
        text = self._tokenizer.apply_chat_template(
            messages, tools=tools, add_generation_prompt=True, tokenize=False
        )
        bos_token = self._tokenizer.tokenizer.bos_token
        inputs = self._tokenizer(
            text=text,
            images=images or None,
            add_special_tokens=not (bos_token and text.startswith(bos_token)),
            return_tensors="pt",
            **self._engine_arguments.get("mm_processor_kwargs") or {},
        )
        return dict(inputs.to(self._model.device, self._model.dtype))


class GenerationEngine(_Engine):
    """Answers the tasks `generate` and `chat`."""

    def __init__(self, model: Any, tokenizer: Any, engine_arguments: Mapping[str, Any]) -> None:
        from transformers import GenerationConfig

        super().__init__(model, tokenizer, engine_arguments)
        eos = model.generation_config.eos_token_id
        tokenizer_eos = getattr(getattr(tokenizer, "tokenizer", tokenizer), "eos_token_id", None)
        self._eos_tokens = {*(eos if isinstance(eos, list) else [eos]), tokenizer_eos} - {None}
        # The model's own sampling defaults apply under no other driver.
        model.generation_config = GenerationConfig()

    def _answer_batch(self, batch: Batch) -> Iterator[Answer]:
        import torch

        sampling, inputs = batch.sampling, self._inputs(batch)
        stop_tokens = set(sampling.get("stop_token_ids") or ())
        if not sampling.get("ignore_eos"):
            stop_tokens |= self._eos_tokens
        if sampling.get("seed") is not None:
            torch.manual_seed(sampling["seed"])
        top_steps: list[Any] = []
        count, prompt_length = sampling.get("n", 1), inputs["input_ids"].shape[1]
        stop = sampling.get("stop") or ()
        stop_texts = [stop] if isinstance(stop, str) else stop
        prompt_logprobs = self._prompt_logprobs(batch) if "prompt_logprobs" in sampling else {}
        stopped: dict[int, int] = {}  # How many tokens an answer had when it met a stop string, by its place.

        def meets_stop_text(sequences: Any, scores: Any, **_: Any) -> Any:
            for index, tokens in enumerate(sequences[:, prompt_length:].tolist()):
                if index not in stopped and any(text in self._decode(tokens) for text in stop_texts):
                    stopped[index] = len(tokens)
            return torch.tensor(
                [index in stopped for index in range(len(sequences))], device=sequences.device
            )

        def after_step(module: Any, arguments: Any, output: Any) -> None:
            self._heartbeat.beat()
            if sampling.get("logprobs"):
                top_steps.append(output.logits[:, -1].float().log_softmax(-1).topk(sampling["logprobs"]))

        arguments = _generate_arguments(sampling, sorted(stop_tokens))
        if stop_texts:
            arguments["stopping_criteria"] = [meets_stop_text]
        with self._model.register_forward_hook(after_step):
            sequences = self._model.generate(**inputs, **arguments)
        steps = [(top.indices.tolist(), top.values.tolist()) for top in top_steps]
        generated = sequences[:, prompt_length:].tolist()
        lengths = inputs["attention_mask"].sum(-1).tolist()
        for index, tokens in enumerate(generated):
            row, tokens = batch.rows[index // count], tokens[: stopped.get(index)]
            end = next((position + 1 for position, token in enumerate(tokens) if token in stop_tokens), None)
            tokens = tokens[:end]
            top_logprobs = [
                [
                    [token, logprob]
                    for token, logprob in zip(ids[index], values[index], strict=True)
                    if math.isfinite(logprob)
                ]
                for ids, values in steps[: len(tokens)]
            ]
            text = self._decode(tokens[:-1] if end else tokens)
            answer = Answer(
                row=row.number,
                index=index % count,
                text=text[: min((text.index(each) for each in stop_texts if each in text), default=None)],
                finish_reason="stop" if end or index in stopped else "length",
                prompt_tokens=lengths[index // count],
                token_ids=tokens,
                top_logprobs=top_logprobs or None,
                prompt_logprobs=prompt_logprobs.get(row.number),
            )
            yield tool_calls.parse(answer) if sampling.get("tools") else answer

    def _prompt_logprobs(self, batch: Batch) -> dict[int, list[float | None]]:
        found: dict[int, list[float | None]] = {}
        # Rows go one at a time, because the logits of all their positions would not fit in memory.
        for row in batch.rows:
            inputs = self._inputs(replace(batch, rows=(row,)))
            logprobs = self._model(**inputs).logits[0, :-1].float().log_softmax(-1)
            found[row.number] = [None, *logprobs.gather(-1, inputs["input_ids"][0, 1:, None])[:, 0].tolist()]
            self._heartbeat.beat()
        return found

    def _decode(self, tokens: Sequence[int]) -> str:
        if self._tokenizer is None:
            return " ".join(map(str, tokens))
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def _generate_arguments(sampling: Mapping[str, Any], stop_tokens: list[int]) -> dict[str, Any]:
    """Convert vLLM's sampling parameters into arguments of `generate`."""
    arguments = {
        "max_new_tokens": sampling["max_tokens"],
        "min_new_tokens": sampling.get("min_tokens"),
        "repetition_penalty": sampling.get("repetition_penalty"),
        "eos_token_id": stop_tokens or None,
        "pad_token_id": stop_tokens[0] if stop_tokens else 0,
        "num_return_sequences": sampling.get("n"),
        "do_sample": bool(sampling["temperature"]),
    }
    if arguments["do_sample"]:
        arguments["temperature"], arguments["top_p"] = float(sampling["temperature"]), sampling.get("top_p")
        arguments["top_k"] = max(sampling.get("top_k") or 0, 0)
    if allowed := sampling.get("allowed_token_ids"):
        arguments["prefix_allowed_tokens_fn"] = lambda row, input_ids: allowed
    return {name: value for name, value in arguments.items() if value is not None}


class PoolingEngine(_Engine):
    """Answers the tasks `embed` and `classify`."""

    def _answer_batch(self, batch: Batch) -> Iterator[Answer]:
        # Rows go one at a time, so that a model's handling of padding cannot affect the reference.
        for row in batch.rows:
            inputs = self._inputs(replace(batch, rows=(row,)))
            output = self._model(**inputs)
            answer = Answer(row=row.number, prompt_tokens=inputs["input_ids"].shape[1])
            self._heartbeat.beat()
            if batch.task == "embed":
                vector = self._pool(output.last_hidden_state[0].float())
                yield replace(answer, embedding=(vector / vector.norm()).tolist())
            else:
                yield replace(answer, probabilities=self._activate(output.logits[0].float()).tolist())

    def _activate(self, scores: Any) -> Any:
        """Apply the activation that the config names, under transformers' or Sentence Transformers' keys."""
        hf_config = self._model.config.to_dict()
        activation = (hf_config.get("sentence_transformers") or {}).get("activation_fn")
        activation = activation or hf_config.get("sbert_ce_default_activation_function") or ""
        output_type = hf_config.get("problem_type") or activation.rpartition(".")[2]
        if output_type in ("regression", "Identity"):
            return scores
        is_independent = len(scores) == 1 or output_type in ("multi_label_classification", "Sigmoid")
        return scores.sigmoid() if is_independent else scores.softmax(-1)

    def _pool(self, states: Any) -> Any:
        """Take the mean if the pooling config sets it, else a decoder's last token or an encoder's first."""
        file = Path(self._model.name_or_path, "1_Pooling", "config.json")
        pooling = json.loads(file.read_bytes()) if file.is_file() else {}
        if pooling.get("pooling_mode_mean_tokens") or pooling.get("pooling_mode") == "mean":
            return states.mean(0)
        is_decoder = any(getattr(module, "is_causal", False) for module in self._model.modules())
        return states[-1 if is_decoder else 0]
