description: Shows that matrixrun works here, with no model and no network
cases:
  command:
    set:
      command: [sh, -c, 'echo "$1" > "$MATRIXRUN_OUT/word" && grep -F "$1" "$MATRIXRUN_CELL"', smoke, "${vars.word}"]
    matrix:
      vars.word: [alpha, beta]
  python:
    set:
      function: matrixrun.cell.smoke:fresh_process
    matrix:
      start: [warm, cold]
      vars.word: [alpha, beta]
