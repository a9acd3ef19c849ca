- id: matrixrun-check
  name: matrixrun check
  description: Validates every suite and its known-issue rules, without running anything.
  entry: matrixrun check
  language: python
  # A change to one file can break any suite that extends it or shares its rules.
  pass_filenames: false
  files: (^|/)(conf|suites?)/.*\.ya?ml$
