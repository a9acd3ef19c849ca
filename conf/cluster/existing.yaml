# The Ray cluster that this machine is part of, as inside `ray job submit`.
address: auto
