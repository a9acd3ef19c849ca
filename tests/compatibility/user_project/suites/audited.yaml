set: {function: "release_functions:fail_unless_fixed", resources.cpus: 0.5}
cases:
  wide: {matrix: {vars.n: [1, 2]}}
  changed: {set: {vars.n: 2}}
  patched: {set: {vars.n: 2}}
known_issues:
  wide: {issue: o/r#1, reason: Known., when: {case: wide}, error: too large}
  changed: {issue: o/r#2, reason: Known., when: {case: changed}, error: too small}
  patched: {issue: o/r#3, reason: Known., when: {case: patched}, action: workaround, set: {env.FIXED: "1"}}
