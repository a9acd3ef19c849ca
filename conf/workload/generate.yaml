# Carries on unfinished sentences. Any language model can.
task: generate
data: {generator: openings}
