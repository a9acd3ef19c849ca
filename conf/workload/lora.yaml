# Two generated adapters in one batch. Each row is also sent to the base model, whose answer must differ.
task: chat
sampling: {max_tokens: 16}
data:
  - {prompt: Tell me a story., adapter: random-1}
  - {prompt: Describe a cat., adapter: random-1}
  - {prompt: Tell me a story., adapter: random-2}
  - {prompt: Describe a cat., adapter: random-2}
