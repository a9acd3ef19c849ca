# One label for each sentence, with the probabilities of all labels.
task: classify
data: {generator: openings}
