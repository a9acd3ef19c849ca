# Completes unfinished sentences, which any language model can do.
task: generate
data: {generator: openings}
