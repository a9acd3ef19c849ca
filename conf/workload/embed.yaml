# One vector for each sentence.
task: embed
data: {generator: openings}
