tp: 1
pp: 1
replicas: 1
