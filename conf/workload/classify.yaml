# One label for each sentence, with the chances of all labels.
task: classify
data: {generator: openings}
