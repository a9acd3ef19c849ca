# A phase for each kind of constraint. The check `structure` validates each answer against its constraint.
task: chat
sampling: {max_tokens: 48}
phases:
  - data:
      - {prompt: "What is the capital of France?", expected: Paris}
      - {prompt: "What is the capital of Japan?", expected: Tokyo}
    sampling: {structured_outputs: {choice: [Rome, Tokyo, Paris]}}
  - data: ["Give a date in the form YYYY-MM-DD.", "When did people first land on the Moon?"]
    sampling: {structured_outputs: {regex: '[0-9]{4}-[0-9]{2}-[0-9]{2}'}}
  - data: ["Describe a cat as JSON, with its animal, legs and whether it is tame."]
    sampling:
      structured_outputs:
        json:
          type: object
          properties:
            animal: {enum: [cat, dog, hen]}
            legs: {type: integer, minimum: 0, maximum: 8}
            tame: {type: boolean}
          required: [animal, legs, tame]
          additionalProperties: false
