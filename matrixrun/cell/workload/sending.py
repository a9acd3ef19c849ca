"""Turns a batch into the calls of an engine: one for each turn of its conversations."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby

from matrixrun.cell.outputs import Answer
from matrixrun.cell.workload.inputs import Batch, Row


def rows_of_replica(batch: Batch, replica: int, replica_count: int) -> Batch:
    """Return a replica's share of the batch. All turns of a conversation go to one replica."""
    first_turns = [row.number for row in batch.rows if row.turn == 1]
    offset = batch.rows[0].number - 1
    own = set(first_turns[(replica - offset) % replica_count :: replica_count])
    return replace(batch, rows=tuple(row for row in batch.rows if row.number - row.turn + 1 in own))


def answer_batch(
    answer: Callable[[Batch], list[Answer]], batch: Batch, *, row_sampling: bool
) -> Iterator[list[Answer]]:
    """Yield the answers of each call. Without `row_sampling`, the rows of a call have the same sampling."""
    history: dict[int, list[dict[str, object]]] = {}  # The conversation so far, by the next turn's number.
    later_turns = {row.number for row in batch.rows if row.turn > 1}
    for turn, group in groupby(sorted(batch.rows, key=lambda row: row.turn), key=lambda row: row.turn):
        # A turn whose question got no answer is not sent, and the check `count` reports both.
        rows = {
            row.number: row if turn == 1 else replace(row, messages=history[row.number])
            for row in group
            if turn == 1 or row.number in history
        }
        part = replace(batch, rows=tuple(rows.values()))
        for call in [part] if row_sampling and rows else split_by_sampling(part):
            answers = answer(call)
            for each in answers:
                if each.row + 1 in later_turns and each.row in rows and not each.index:
                    reply = {"role": "assistant", "content": each.text}
                    history[each.row + 1] = [*rows[each.row].conversation(), reply]
            yield answers


def split_by_sampling(batch: Batch) -> list[Batch]:
    """Return a batch for each distinct sampling, whose `sampling` holds for all of its rows."""
    groups: dict[str, list[Row]] = {}
    for row in batch.rows:
        groups.setdefault(json.dumps(row.sampling) if row.sampling else "", []).append(row)
    return [
        replace(batch, rows=tuple(rows), sampling=batch.sampling_for(rows[0])) for rows in groups.values()
    ]
