# Asks for the colour of generated images, so a model that does not see them fails.
task: chat
data: {generator: colours}
sampling: {max_tokens: 16}
