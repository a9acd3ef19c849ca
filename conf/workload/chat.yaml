# Questions that even a small instruction-tuned model answers.
task: chat
data:
  - {prompt: "What is the capital of France?", expected: Paris}
  - {prompt: "What is the capital of Japan?", expected: Tokyo}
  - {prompt: "What is the capital of Italy?", expected: Rome}
