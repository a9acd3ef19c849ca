"""Drivers written against 0.1.0. They must keep working as they are, so do not edit them."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

from matrixrun.cell.driver import Driver, Failed, Skip
from matrixrun.cell.mistakes import WorkloadError, require_keys, texts_of, whole
from matrixrun.cell.model_driver import ModelDriver
from matrixrun.cell.outputs import Answer


class Echo(ModelDriver):
    """The example of docs/own-drivers.md, with the fields that `compare` needs."""

    @contextmanager
    def engine(self, config):
        yield self

    def answer(self, batch):
        top = [[[7, -0.5]]] if batch.sampling.get("logprobs") else None
        return [
            Answer(row=row.number, text=row.question(), token_ids=[7], top_logprobs=top) for row in batch.rows
        ]


class Shout(Echo):
    """Overrides every method of ModelDriver, and passes the config dict on to each through `super()`."""

    def validate(self, config):
        super().validate(as_json(config))
        require_keys("vars", "vars", config["vars"], ("volume", "word"))
        whole("vars.volume", "volume", config["vars"].get("volume", 1))
        texts_of("vars.word", "the word", config["vars"].get("word"))
        if config["parallel"]["tp"] > 1:
            raise WorkloadError("parallel.tp", "this engine has one rank")

    def requires(self, config):
        return (*super().requires(as_json(config)), "json")

    def variables(self, config):
        return {**super().variables(as_json(config)), "SHOUT_MARK": "!"}

    def fetch_key(self, config):
        return f"shout {super().fetch_key(as_json(config))}"

    def fetch(self, config):
        super().fetch(as_json(config))
        Path("fetched").touch()

    def preload(self, config):
        super().preload(as_json(config))

    def copies(self, config):
        return super().copies(as_json(config))

    def batches(self, config):
        return super().batches(as_json(config))

    def measure(self):
        return {**super().measure(), "loudness": 11}

    def run(self, config):
        return {**super().run({**as_json(config), "vars": {}}), "batches": len(self.batches(config))}

    @contextmanager
    def engine(self, config):
        assert as_json(config)["vars"] == {} and Path("fetched").exists()
        yield self

    def answer(self, batch):
        assert (batch.task, batch.phase, batch.sampling["max_tokens"]) == ("chat", 1, 32)
        texts = {row.number: row.conversation()[-1]["content"].upper() for row in batch.rows}
        return [Answer(row=number, text=text + os.environ["SHOUT_MARK"]) for number, text in texts.items()]


class Plain(Driver):
    def run(self, config):
        if as_json(config)["vars"]["word"] == "skip":
            raise Skip("not here")
        raise Failed("it broke", {"type": "Broke", "message": "on purpose", "kind": "bug"})


def as_json(config):
    """A copy made through JSON, which only works if the config is plain data."""
    assert isinstance(config, dict)
    return json.loads(json.dumps(config))
