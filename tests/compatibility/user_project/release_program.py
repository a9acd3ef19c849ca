"""A program written against the Python API of 0.1.0. It must keep working as it is, so do not edit it."""

import io
import json
import sys

import matrixrun


def fields(value, names):
    return {name: getattr(value, name) for name in names.split()}


selection = matrixrun.load(
    "suite=sdk", "device=cpu", multirun=True, only=(), cells=(), config_dirs=(), cwd=sys.argv[1]
)
plan = selection.plan()
result = selection.run(output=io.StringIO())
try:
    matrixrun.load("suite=sdk", "driver=shout", "parallel.tp=2", only="case=shout", cwd=sys.argv[1])
except matrixrun.ConfigError as error:
    refused = fields(error, "where problem hint")

cells = {}
for cell in result.cells:
    cells[cell.id] = fields(cell, "suite id axes verdict red reason rules log out rerun")
    cells[cell.id]["cause"] = cell.cause and fields(cell.cause, "type message kind code line")
summary = {
    "selected": [fields(cell, "suite id axes config") for cell in selection.cells],
    "planned": [fields(cell, "suite id axes skip start end node gpus") for cell in plan.cells],
    "cells": cells,
    "refused": refused,
    **fields(plan, "makespan lower_bound"),
    **fields(result, "exit_code folder"),
}
print(json.dumps(summary, default=str))
